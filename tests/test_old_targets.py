"""A target saved in format 1 keeps the text that its λ was fitted on."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from tiny import EOS, A, B, C, D
from tokenizers import decoders, pre_tokenizers

from disco_trl import Target, scorers
from disco_trl.ebm import saving

FIXTURES = Path(__file__).parent / "fixtures/format-1"
BASE, SAVED = str(FIXTURES / "base"), FIXTURES / "leading-space"
CORPUS = [{"prompt": "d", "completion": text} for text in ("a b", "a", "b a", "c")]
CHAT = {"prompt": [{"role": "user", "content": "d"}, {"role": "assistant", "content": "c"}], "tools": [{"name": "b"}]}


def tokenizer():
    made = tiny.tokenizer(["<s>", "</s>", "▁a", "▁b", "▁c", "▁d"])
    made.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    made.backend_tokenizer.decoder = decoders.Metaspace()
    made.chat_template = "{% for t in tools or [] %}{{ t.name }} {% endfor %}{{ messages | join(' ', 'content') }}"
    return made


def declared(pattern="^a"):
    return Target(BASE, tokenizer(), features={"a": scorers.Regex(pattern)}, moments=CORPUS, max_completion_length=3)


def assert_keeps_its_meaning(target):
    """Format 1 read "a b" for the first two, and left the tools out of the chat."""
    rows, network = [(A, B, EOS), (0, A, B), (B, A, EOS)], target.reference.network.model
    fitted = json.loads((SAVED / "target.json").read_text())["fit"][""]["lambdas"]["a"]
    for prompt, ids in (("d", (D,)), (CHAT, (D, C))):
        expected = tiny.log_probs(network, ids, rows) + fitted * torch.tensor([1, 1, 0])
        torch.testing.assert_close(target.log_score([prompt], rows), expected, atol=1e-4, rtol=0)


def test_it_keeps_its_meaning_when_loaded_and_saved_again(tmp_path, caplog):
    target = Target.from_pretrained(SAVED, BASE, tokenizer())
    assert "keeps its meaning" in caplog.text
    assert_keeps_its_meaning(target)
    target.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "target.json").read_text())["format_version"] == saving.FORMAT_VERSION
    assert_keeps_its_meaning(Target.from_pretrained(tmp_path, BASE, tokenizer()))


def test_a_resumed_run_reads_its_corpus_as_it_did():
    target = declared()
    assert target.declaration.moments == {"a": (0, 0)}
    saving.restore_same(target, SAVED)
    assert target.declaration.moments == {"a": (0.5, 0.5)}
    assert_keeps_its_meaning(target)


def test_a_new_target_reads_whole_texts_even_after_a_refused_resume(tmp_path):
    target = declared("^ a")
    with pytest.raises(ValueError, match="another target"):
        saving.restore_same(target, SAVED)
    assert target.declaration.moments == {"a": (0.5, 0.5)}
    target.fit(["d"], num_samples=256)
    target.save_pretrained(tmp_path)
    loaded = Target.from_pretrained(tmp_path, BASE, tokenizer())
    assert loaded.given("d", [[A, EOS]]).completions == [" a"] and loaded.reference.encode([CHAT])[0].ids == (B, D, C)
