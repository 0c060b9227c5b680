"""Products that are looked up from the decoder give the gradient of the model's own forward pass."""

from contextlib import nullcontext

import pytest
import tiny
import torch
from test_language_model import FAMILIES, PROMPTS, draw, gradient, oracle, with_lora
from tiny import A, B, C, D
from torch.utils.flop_counter import FlopCounterMode

LONG = [(A, B, C) * 14] * 14 + [(D, A) * 20] * 5 + [(C,)] * 2


def differentiate(lm, prompts, drawn):
    places = lm.tape.find(prompts, drawn.ids, drawn.lengths, drawn.log_probs)
    with lm.differentiable():
        for chunk in lm.chunks(prompts, drawn.ids, drawn.lengths):
            with lm.tape.replayed(chunk, places):
                log_probs = lm.differentiate(chunk, drawn.ids, None, None)[0]
            log_probs.sum().backward()
    return places


def check(network, prompts=PROMPTS, room=None, **settings):
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    lm = tiny.language_model(network, 6, **settings)
    lm.memory.budget = room or lm.memory.budget
    drawn = draw(lm, prompts, slopes=True)
    oracle(network, prompts, drawn).sum().backward()
    wanted, places = gradient(network), differentiate(lm, prompts, drawn)
    torch.testing.assert_close(gradient(network), wanted, atol=2e-3, rtol=1e-3)
    return lm, places


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_with_all_weights(family):
    assert check(tiny.model(family, **FAMILIES[family]))[1] is not None


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"bias": "all"}])
def test_adapters(family, settings):
    assert check(with_lora(tiny.model(family), **settings))[1] is not None


def test_samples_that_share_a_row_or_are_decoded_in_parts():
    assert check(with_lora(tiny.model("llama")), LONG)[1] is not None
    assert check(with_lora(tiny.model("llama")), chunk_samples=5, chunk_tokens=24)[1] is not None


def test_tokens_that_it_has_no_room_for_are_computed():
    lm, places = check(tiny.model("llama"), room=40_000)
    assert 0 < (places >= 0).sum() < (check(tiny.model("llama"))[1] >= 0).sum()
    assert sum(held.nbytes for held in lm.tape.layers.values()) <= 40_000


def test_a_layer_with_a_hook_runs_as_it_is():
    network = tiny.model("llama")
    network.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, outputs: outputs.tanh())
    assert check(network)[1] is not None


def test_it_is_not_used_after_the_weights_change_or_with_checkpointing():
    lm = tiny.language_model(network := tiny.model("llama"), 6)
    drawn = draw(lm, PROMPTS, slopes=True)
    network.model.norm.weight.data *= 1.01
    assert lm.tape.find(PROMPTS, drawn.ids, drawn.lengths, lm.score(PROMPTS, drawn.ids, drawn.lengths)) is None
    lm.network.enable_checkpointing()
    assert differentiate(lm, PROMPTS, draw(lm, PROMPTS, slopes=True)) is None


def test_it_spares_most_products_of_the_forward_pass():
    lm = tiny.language_model(tiny.model("llama"), 24, stop_ids=[])
    drawn, flops = draw(lm, PROMPTS, slopes=True), []
    (chunk,) = lm.chunks(PROMPTS, drawn.ids, drawn.lengths)
    for tape in (
        nullcontext(),
        lm.tape.replayed(chunk, lm.tape.find(PROMPTS, drawn.ids, drawn.lengths, drawn.log_probs)),
    ):
        with FlopCounterMode(display=False) as counter, tape:
            lm.differentiate(chunk, drawn.ids, None, None)
        flops.append(counter.get_flop_counts()["Global"][torch.ops.aten.mm])
    assert flops[1] < flops[0] / 8
