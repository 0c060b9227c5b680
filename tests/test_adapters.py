"""Every way that PEFT wraps a layer trains or is refused, and a classifier may be saved as an adapter."""

import peft
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from tiny import BOS, EOS, A, B, C
from transformers import AutoModelForSequenceClassification

from disco_trl import scorers
from disco_trl.lm.model import padded

pytestmark = pytest.mark.usefixtures("short_study")

ATTENTION = ["q_proj", "v_proj"]
REWARD = {"reward_funcs": scorers.Keywords("a", count=True)}
ADAPTERS = {
    "embeddings": lambda: LoraConfig(target_modules=["embed_tokens"]),
    "head": lambda: LoraConfig(target_modules=["lm_head"]),
    "dora": lambda: LoraConfig(target_modules=["embed_tokens", "v_proj", "lm_head"], use_dora=True),
    "modules_to_save": lambda: LoraConfig(target_modules=ATTENTION, modules_to_save=["embed_tokens", "lm_head"]),
    "trainable tokens": lambda: LoraConfig(target_modules=ATTENTION, trainable_token_indices=[A, B]),
    "tokens alone": lambda: peft.TrainableTokensConfig(token_indices=[A, B]),
    "target_parameters": lambda: LoraConfig(target_modules=[], target_parameters=["lm_head.weight", "v_proj.weight"]),
    "ia3": lambda: peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "loha": lambda: peft.LoHaConfig(target_modules=ATTENTION),
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_trains_against_a_fixed_reference(tmp_path, kind, tied):
    network, arguments = tiny.model("llama", tie_word_embeddings=tied), {"peft_config": ADAPTERS[kind](), **REWARD}
    start = tiny.log_probs(network)
    trainer = tiny.trainer(tmp_path, network, None, arguments, max_steps=3, learning_rate=0.02, beta=0.5)
    trainer.train()
    tuned = tiny.log_probs(trainer.model)
    assert tuned.exp() @ tiny.count(A) > start.exp() @ tiny.count(A)
    for lm, expected in ((trainer.policy, tuned), (trainer.target.reference, start)):
        found = lm.score([(BOS,)] * len(tiny.ALL), *padded(tiny.ALL, 3)).sum(1).double()
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def merged():
    network = get_peft_model(tiny.model("llama"), LoraConfig(target_modules=ATTENTION))
    network.merge_adapter()
    return network


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (merged, "unmerge_adapter"),
        (lambda: get_peft_model(tiny.model("llama"), LoraConfig(target_modules=ATTENTION), mixed=True), "cannot save"),
        (
            lambda: get_peft_model(tiny.model("llama"), peft.PolyConfig(target_modules=ATTENTION)),
            "PolyConfig.*task_ids",
        ),
    ],
)
def test_an_adapter_that_cannot_train_is_refused_at_once(tmp_path, make, message):
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, make(), None, REWARD)


def test_a_routers_balancing_loss_is_said_not_to_apply(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    network = tiny.model("qwen3_moe", **sizes, output_router_logits=True, router_aux_loss_coef=0.5)
    with pytest.warns(UserWarning, match=r"router_aux_loss_coef=0.5\) is not applied"):
        trainer = tiny.trainer(tmp_path, network, None, REWARD)
    assert trainer.policy.shortcuts.share and trainer.policy.shortcuts.cache


def saved_adapter(folder, outputs, words=tiny.WORDS, family="llama", **adapter):
    """A classifier tuned over a language model, which has no head for it."""
    for part in (tiny.model(family), tiny.tokenizer()):
        part.save_pretrained(folder / "base")
    base = AutoModelForSequenceClassification.from_pretrained(folder / "base", num_labels=outputs)
    base.resize_token_embeddings(len(words))
    network = get_peft_model(base, LoraConfig(**{"task_type": "SEQ_CLS", "init_lora_weights": False, **adapter}))
    network.save_pretrained(folder / "adapter")
    return network.eval()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("words", [tiny.WORDS, ["<s>", "</s>", "e", "c", "b", "a", "d"]])
def test_a_reward_model_saved_as_an_adapter(tmp_path, family, words):
    network, own = saved_adapter(tmp_path, 1, words, family), tiny.tokenizer(words)
    if words != tiny.WORDS:
        own.save_pretrained(tmp_path / "adapter")
    scorer = scorers.from_dict(scorers.RewardModel(tmp_path / "adapter").to_dict())
    expected = [network(**own("a" + text, return_tensors="pt")).logits.item() for text in (" b", " e c")]
    assert scorer(["a", "a"], [" b", " e c"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("label", ["LABEL_2", "good"])
def test_a_classifier_saved_as_an_adapter(tmp_path, label):
    network = saved_adapter(tmp_path, 3)
    if label == "good":
        network.config.id2label = dict(enumerate(["bad", "fair", "good"]))
        network.config.save_pretrained(tmp_path / "adapter")
    expected = network(torch.tensor([[C, EOS]])).logits.softmax(1)[0, 2].item()
    assert scorers.Classifier(str(tmp_path / "adapter"), label)(None, ["c </s>"]) == pytest.approx([expected], abs=1e-5)


def test_an_adapter_saved_without_its_head_is_refused(tmp_path):
    saved_adapter(tmp_path, 1, task_type=None)
    with pytest.raises(ValueError, match="lacks.*score.weight"):
        scorers.RewardModel(str(tmp_path / "adapter"))
