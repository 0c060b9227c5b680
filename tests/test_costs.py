"""Work that a run should not do."""

import pytest
import tiny

from disco_trl.critics.token_critic import TokenCritic

pytestmark = pytest.mark.usefixtures("short_study")


def counted(monkeypatch, owner, name):
    calls, work = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or work(*arguments))
    return calls


def test_a_critic_with_no_say_is_seldom_fitted(tmp_path, monkeypatch):
    monkeypatch.setattr("disco_trl.critics.token_critic._PATIENCE", 8)
    monkeypatch.setattr(TokenCritic, "_say", lambda *_: 0.0)
    fits = counted(monkeypatch, TokenCritic, "_fit")
    tiny.trainer(tmp_path, constraints=[tiny.HAS["a"]], max_steps=24).train()
    assert 2 <= len(fits) <= 12
