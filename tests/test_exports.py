"""What is saved is the policy that was trained, and generates what was measured."""

import re
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig, pipeline

from disco_trl import Target, ppo_loop, scorers
from disco_trl.lm.loading import load_model, load_tokenizer
from disco_trl.lm.reopening import MismatchError

pytestmark = pytest.mark.usefixtures("short_study")

QUICK = {"features": {"b": tiny.HAS["b"]}, "moments": {"b": 0.5}, "max_steps": 3, "fit_samples": 256}
QUICK |= {"learning_rate": 0.05, "per_device_train_batch_size": 16}
SKEWED = {"do_sample": True, "top_k": 2, "top_p": 0.5, "min_p": 0.3, "temperature": 0.2, "repetition_penalty": 3.0}
SKEWED |= {"no_repeat_ngram_size": 1, "min_new_tokens": 2, "suppress_tokens": [tiny.A], "num_beams": 2}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(network, **generation):
    network.generation_config.update(**generation)
    network.save_pretrained("base"), tiny.tokenizer().save_pretrained("base")
    return load_model("base")


def trained(network, adapter=None, words=tiny.WORDS, **changes):
    peft = {} if adapter is None else {"peft_config": LoraConfig(**{"r": 2, "target_modules": ["q_proj"], **adapter})}
    trainer = tiny.trainer("run", network, ["c"], peft, words, **QUICK | changes)
    trainer.train()
    return trainer


def from_card(folder):
    snippet = {}
    exec(re.search("```python(.*?)```", Path(folder, "README.md").read_text(), re.S)[1], snippet)  # Our own template.
    return snippet["model"]


def assert_same(model, policy, space=tiny.ALL[::12]):
    torch.testing.assert_close(*(tiny.log_probs(m, space=space) for m in (model, policy)), atol=1e-4, rtol=0)


def assert_draws(rows, policy, temperature):
    """The share of completions with each token, against enumeration."""
    stops = (tiny.EOS, tiny.D)
    space = tiny.completions(stops=stops)
    chances = tiny.log_probs(policy, (tiny.C,), space, temperature).exp()
    ends = [next((i + 1 for i, token in enumerate(row) if token in stops), len(row)) for row in rows]
    assert max(ends) == 3
    for token in range(6):
        exact = float(chances @ tiny.has(token, space))
        share = sum(token in row[:end] for row, end in zip(rows, ends, strict=True)) / len(rows)
        assert share == pytest.approx(exact, abs=4 * (exact * (1 - exact) / len(rows)) ** 0.5)


@pytest.mark.parametrize("kind", ["full", "checkpoint", "merged", "adapter"])
def test_generate_and_pipeline_draw_the_policy(kind):
    network = stored(tiny.model("llama"), **SKEWED)
    adapter = {} if kind in ("merged", "adapter") else None
    trainer = trained(network, adapter, temperature=1.3, eos_token_id=[tiny.EOS, tiny.D], save_strategy="steps")
    trainer.save_merged("run") if kind == "merged" else trainer.save_model()
    folder = "run/checkpoint-3" if kind == "checkpoint" else "run"
    models = (
        [from_card(folder), load_model(folder)] if kind == "adapter" else [AutoModelForCausalLM.from_pretrained(folder)]
    )
    for model in models:
        rows = model.generate(input_ids=torch.full((2000, 1), tiny.C))[:, 1:]
        assert model.generation_config.eos_token_id == [tiny.EOS, tiny.D]
        assert_draws(rows.tolist(), trainer.model, 1.3)
    settings = {"generation_config": GenerationConfig.from_pretrained(folder)} if kind == "adapter" else {}
    results = pipeline("text-generation", folder)("c", num_return_sequences=2000, return_tensors=True, **settings)
    assert_draws([result["generated_token_ids"][1:] for result in results], trainer.model, 1.3)
    assert network.generation_config.top_k == GenerationConfig.from_pretrained("base").top_k == 2


@pytest.mark.parametrize(("stops", "saved"), [([], [tiny.D]), ([tiny.A], [tiny.D, tiny.A]), (None, [tiny.D, tiny.EOS])])
def test_the_models_own_stop_tokens_are_kept(stops, saved):
    trained(tiny.model(eos_token_id=[tiny.D]), eos_token_id=stops).save_model()
    model = AutoModelForCausalLM.from_pretrained("run")
    assert model.generation_config.eos_token_id == saved and model.config.eos_token_id == [tiny.D]
    assert model.config.use_cache


@pytest.mark.parametrize(
    ("family", "adapter", "tied"),
    [
        ("llama", {}, True),
        ("llama", {"trainable_token_indices": [2, 3]}, True),
        ("llama", {"layer_replication": [(0, 2), (1, 2)]}, True),
        ("llama", {"target_modules": ["lm_head"]}, False),
        ("llama", {"target_modules": ["embed_tokens"]}, False),
        ("llama", {"modules_to_save": ["lm_head"]}, False),
        ("bart", {"target_modules": ["lm_head"]}, False),
        ("t5", {"target_modules": ["lm_head"]}, True),
    ],
)
def test_a_tied_table_is_untied_only_where_the_adapter_unties_it(family, adapter, tied):
    trainer = trained(stored(tiny.model(family, tie_word_embeddings=True)), adapter)
    trainer.save_model(), trainer.save_merged("merged")
    assert_same(load_model("run"), trainer.model), assert_same(merged := load_model("merged"), trainer.model)
    assert merged.config.tie_word_embeddings == tied


@pytest.mark.parametrize(("size", "tied"), [(7, True), (16, False)])
def test_added_tokens_come_back_with_the_folders_own_tokenizer(size, tied):
    network = stored(tiny.model("llama", tie_word_embeddings=tied))
    network.resize_token_embeddings(size, mean_resizing=False)
    trainer = trained(network, {}, [*tiny.WORDS, "e"])
    trainer.processing_class.chat_template = "{{ messages[0].content }}"
    trainer.save_model()
    for model in (from_card("run"), loaded := load_model("run")):
        assert_same(model, trainer.model, [(6, 2, 6), (3, 6, 1)])
    tokenizer = load_tokenizer(None, loaded)
    assert tokenizer("e").input_ids == [6] and tokenizer.chat_template == "{{ messages[0].content }}"
    scores = [target.log_score("e", ["e b"]) for target in (Target.from_pretrained("run"), trainer.target)]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("active", [["second"], ["default", "second"], "added by transformers"])
def test_the_adapters_that_were_trained_are_those_that_load_and_resume(active):
    def build():
        network = stored(tiny.model("llama"))
        if isinstance(active, str):
            network.add_adapter(LoraConfig(target_modules=["v_proj"]))
            return network
        network = get_peft_model(network, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        network.add_adapter("second", LoraConfig(target_modules=["q_proj"]))
        network.base_model.set_adapter(active)
        return network

    trainer = trained(build(), save_strategy="steps", save_steps=2)
    trainer.save_model(), trainer.save_merged("merged")
    resumed = tiny.trainer("again", build(), ["c"], **QUICK)
    resumed.train("run/checkpoint-2")
    for model in (load_model("run"), from_card("run"), from_card("merged"), resumed.model):
        assert_same(model, trainer.model)


def test_a_target_reopens_when_its_base_was_an_adapter():
    first = get_peft_model(stored(tiny.model("llama")), LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    first.save_pretrained("sft")
    trainer = trained("sft")
    trainer.save_model()
    scores = [target.log_score("c", ["b"]) for target in (Target.from_pretrained("run"), trainer.target)]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)
    assert_same(load_model("run", base="sft"), trainer.model)


@pytest.mark.parametrize(("dtype", "change"), [(torch.float32, 1.2), (torch.bfloat16, 1.01)])
def test_an_adapter_of_a_base_changed_in_memory_is_an_error_that_loses_nothing(dtype, change):
    network = stored(tiny.model("llama")).to(dtype)
    network.model.layers[0].mlp.up_proj.weight.data *= change
    with pytest.warns(UserWarning, match="can still resume"):
        trainer = trained(network, {}, save_strategy="steps")
    with pytest.raises(MismatchError, match="use save_merged"):
        trainer.save_model()
    assert not Path("run/adapter_config.json").exists() and list(Path("run").glob("_mismatched-*/adapter_config.json"))
    trainer.save_merged("merged", torch.float32)
    weights = [model.model.layers[0].mlp.up_proj.weight.float() for model in (load_model("merged"), network)]
    assert torch.equal(*weights)


def test_full_weights_that_load_as_another_model_are_an_error():
    trainer = trained(stored(tiny.model("llama")))
    trainer.model.config.hidden_act = "tanh"  # The layers that are already built do not see this.
    with pytest.raises(MismatchError, match="log-probabilities differ"):
        trainer.save_model()
    trainer.model.config.intermediate_size += 1
    with pytest.raises(MismatchError, match="opening it raises"):
        trainer.save_model()


def test_a_host_without_memory_for_the_check_still_saves(monkeypatch):
    trainer, memory = trained(tiny.model()), psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=1000))
    with pytest.warns(UserWarning, match="unchecked"):
        trainer.save_model()
    assert_same(load_model("run"), trainer.model)


@pytest.mark.parametrize("adapter", [None, {}])
def test_every_card_is_ours_and_holds_no_local_path(tmp_path, adapter):
    judge = tiny.model("llama", auto=AutoModelForSequenceClassification, num_labels=1)
    judge.save_pretrained("private/judge"), tiny.tokenizer().save_pretrained("private/judge")
    stored(tiny.model("llama"))
    nested = ~scorers.Classifier(str(tmp_path / "private/judge"), "LABEL_0", 0.5, tokenizer="private/judge")
    features = {"b": tiny.HAS["b"], "nested": nested, "reward": scorers.RewardModel("private/judge")}
    trainer = trained(str(tmp_path / "base"), adapter, features=features, save_strategy="steps")
    trainer.save_model(tmp_path / "private/copy")
    trainer.create_model_card(dataset_name=str(tmp_path / "private/prompts.csv"))
    cards = [card.read_text() for card in tmp_path.rglob("README.md")]
    assert len(cards) == 3 and all("Declared target" in card for card in cards)
    assert not [card for card in cards if "private" in card or str(tmp_path.parent) in card]


def test_a_loop_style_save_is_checked_and_samples_the_policy(tmp_path):
    network = tiny.model("llama")
    network.generation_config.update(do_sample=True, top_k=1)
    network.save_pretrained(tmp_path / "base")
    model = ppo_loop.AutoModelForCausalLMWithValueHead.from_pretrained(tmp_path / "base", peft_config=LoraConfig())
    trainer = ppo_loop.PPOTrainer(ppo_loop.PPOConfig(batch_size=4), model, tokenizer=tiny.tokenizer())
    trainer.save_pretrained(tmp_path / "good")
    assert GenerationConfig.from_pretrained(tmp_path / "good").top_k == 0 and model.generation_config.top_k == 1
    model.pretrained_model.get_output_embeddings().weight.data.mul_(2)
    with pytest.raises(ValueError, match="does not load as the trained policy"):
        trainer.save_pretrained(tmp_path / "bad")
