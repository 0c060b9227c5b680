"""Loading options reach every model. What depends on a GPU is in `on_device.py`."""

import pickle
from pathlib import Path

import pytest
import tiny
import torch
import transformers.utils.hub
from peft import LoraConfig
from tiny import HAS
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig

from disco_trl import DistributionalTrainer, GDCConfig, Target, audit, scorers
from disco_trl.ebm.proposal import as_sampler

pytestmark = pytest.mark.usefixtures("short_study")

TOKEN = "hf_dummy_token"


@pytest.fixture
def folders(tmp_path):
    judge = tiny.model(auto=AutoModelForSequenceClassification, num_labels=1, pad_token_id=0, n_embd=64)
    for name, network in (("base", tiny.model()), ("other", tiny.model(seed=1)), ("judge", judge)):
        network.save_pretrained(tmp_path / name), tiny.tokenizer().save_pretrained(tmp_path / name)
    return [str(tmp_path / name) for name in ("base", "other", "judge")]


@pytest.fixture
def asked(monkeypatch):
    """The folder, token and revision of each request for a model's or a tokenizer's config."""
    found, fetch = set(), transformers.utils.hub.cached_files

    def spy(path_or_repo_id, filenames, **options):
        if {"config.json", "tokenizer_config.json"} & {*filenames}:
            found.add((Path(path_or_repo_id).name, options.get("token"), options.get("revision") or "main"))
        return fetch(path_or_repo_id, filenames, **options)

    monkeypatch.setattr(transformers.utils.hub, "cached_files", spy)
    return found


def test_the_trainers_options_reach_its_reference_proposal_and_reward_model(tmp_path, folders, asked):
    base, other, judge = folders
    options = {"dtype": "bfloat16", "revision": "v2", "token": TOKEN}
    config = GDCConfig(str(tmp_path / "run"), model_init_kwargs=options, use_cpu=True, max_completion_length=3)
    given = {"reward_funcs": judge, "proposal": other, "peft_config": LoraConfig(fan_in_fan_out=True)}
    trainer = DistributionalTrainer(config, model=base, ref_model=base, **given)
    assert asked == {("base", TOKEN, "v2"), ("other", TOKEN, "main"), ("judge", TOKEN, "main")}
    assert trainer.target.reference.network.base.dtype == trainer._fit_sampler.lm.network.base.dtype == torch.bfloat16
    assert TOKEN.encode() not in pickle.dumps(trainer.target.reference.network.model)


def test_a_targets_options_reach_audits_and_its_saved_copy(tmp_path, folders, asked):
    base, other, _ = folders
    options = {"dtype": "bfloat16", "token": TOKEN}
    target = Target(base, features=HAS, max_completion_length=3, model_init_kwargs=options)
    assert as_sampler(other, target.reference).lm.network.base.dtype == torch.bfloat16
    audit(other, target=target, num_samples=8)
    audit([other], HAS, num_samples=8, max_completion_length=3, model_init_kwargs=options)
    target.save_pretrained(tmp_path / "target")
    loaded = Target.from_pretrained(tmp_path / "target", token=TOKEN, model_init_kwargs={"dtype": "bfloat16"})
    assert loaded.reference.network.base.dtype == torch.bfloat16 and {token for _, token, _ in asked} == {TOKEN}
    assert TOKEN not in (tmp_path / "target/target.json").read_text()


def test_a_scorer_saves_the_options_that_change_its_scores(folders, asked):
    judge, four_bit = folders[2], BitsAndBytesConfig(load_in_4bit=True)
    assert scorers.RewardModel(judge).to_dict() == {"type": "reward_model", "model": judge, "tokenizer": None}
    asked.clear()
    scorer = scorers.RewardModel(judge, revision="v2", dtype=torch.bfloat16, quantization_config=four_bit, token=TOKEN)
    assert asked == {("judge", TOKEN, "v2")} and TOKEN not in str(scorer.to_dict())
    again = scorers.from_dict(scorer.to_dict())
    assert again._network.is_quantized and again._network.dtype == torch.bfloat16 and again.revision == "v2"
    assert again(["a"], [" b"]) == scorer(["a"], [" b"])
    with pytest.raises(ValueError, match="dtype applies to a model name"):
        scorers.RewardModel(again._network, dtype="float16")
