"""The plan for large models, by its own arithmetic. `on_device.py` checks that arithmetic on small ones."""

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from disco_trl.lm.model import LanguageModel
from disco_trl.lm.network import Shortcuts

GIB = 1 << 30
EIGHT_B = {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}


def planned(card, bytes_per_weight, **shape):
    """A Llama with no weights, by default of 7B, on a card that loses 1 GiB to CUDA itself."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=torch.bfloat16)
        tables = 2 * network.lm_head.weight.numel()
        weights = 2 * tables + bytes_per_weight * (network.num_parameters() - tables)
        lm = LanguageModel(
            get_peft_model(network, LoraConfig(r=16, target_modules="all-linear")), tiny.tokenizer(), 1024
        )
    lm.use(Shortcuts(head=True, share=True, cache=True, static=True))
    lm.memory.plan(None, 3, int(card - GIB - weights))
    plan, sizes = lm.describe_plan(256, 8), lm.memory.sizes
    token = sizes.token(1280, True, plan["checkpointing_needed"]) + sizes.logits
    rows = plan["samples_decoded_at_once"]
    return plan, weights + rows * sizes.row(256, 1280, min(rows, 8)) + max(
        1280, plan["tokens_per_backward_pass"]
    ) * token


@pytest.mark.parametrize("shape", [{}, EIGHT_B])
def test_seven_billion_weights_in_four_bits_fit_16_gib(shape):
    plan, used = planned(16 * GIB, 0.56, **shape)
    assert plan["checkpointing_needed"] and plan["samples_decoded_at_once"] >= 4 and used < 14 * GIB


def test_an_80_gb_card_is_filled():
    plan, used = planned(80e9, 2, **EIGHT_B)
    assert not plan["checkpointing_needed"] and plan["samples_decoded_at_once"] >= 64 and 60e9 < used < 76e9


def test_the_cache_is_sized_by_the_heads_own_width():
    network = tiny.model("llama", head_dim=32)
    layers = network(torch.tensor([[tiny.A]])).past_key_values.layers
    assert tiny.language_model(network).memory.sizes.cache == sum(2 * layer.keys.nbytes for layer in layers)
