"""A saved target keeps its meaning: the text that format 1 was fitted on, its scorers, and its policy."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from tiny import EOS, A, B, C, D
from tokenizers import decoders, pre_tokenizers
from transformers import AutoModelForSequenceClassification

from disco_trl import Target, scorers
from disco_trl.ebm import saving

pytestmark = pytest.mark.usefixtures("short_study")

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


@pytest.mark.parametrize("version", [1, saving.FORMAT_VERSION])
def test_a_scorers_folder_is_found_from_elsewhere_and_after_a_move(tmp_path, monkeypatch, version):
    def judged(name):
        return Target(BASE, constraints=~scorers.Classifier(name, "LABEL_0", 0.9), reward_funcs={"r": reward(name)})

    def reward(name):
        return scorers.Classifier(name, "LABEL_1", logit=True)

    for part in (tiny.model(auto=AutoModelForSequenceClassification), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "old/judge")
    monkeypatch.chdir(tmp_path / "old")
    target, file = judged("judge"), tmp_path / "old/run/target.json"
    target.save_pretrained("run")
    if version == 1:  # It stored a folder's name as given.
        text = file.read_text().replace(str(tmp_path / "old/judge"), "judge")
        file.write_text(json.dumps({**json.loads(text), "format_version": 1}))
    saving.restore_same(judged("./judge"), "run")
    monkeypatch.chdir(tmp_path)
    expected = target.log_score("d", ["a b"])
    torch.testing.assert_close(Target.from_pretrained("old/run").log_score("d", ["a b"]), expected)
    shutil.copytree("old", "new")
    saving.restore_same(judged("new/judge"), "new/run")
    shutil.rmtree("old")
    torch.testing.assert_close(Target.from_pretrained("new/run").log_score("d", ["a b"]), expected)


def test_saving_replaces_neither_a_strangers_file_nor_a_policys_target(tmp_path):
    first, second = (Target(BASE, constraints=tiny.HAS[word]) for word in "ab")
    file = tmp_path / "target.json"
    file.write_text("[1]")
    with pytest.raises(FileExistsError, match="not a saved target"):
        first.save_pretrained(tmp_path)
    assert file.read_text() == "[1]"
    file.unlink()
    second.save_pretrained(tmp_path), first.save_pretrained(tmp_path)
    (tmp_path / "training_args.bin").touch()
    first.save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="holds a policy.*its features"):
        second.save_pretrained(tmp_path)
