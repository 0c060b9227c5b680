"""Sampling and scoring against the model's own forward pass, on one unpadded sequence at a time."""

import copy
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare
from tiny import BOS, EOS, A, B, C, D
from tokenizers.processors import TemplateProcessing
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward as attend

from disco_trl import _trl
from disco_trl.lm.heads import Head
from disco_trl.lm.model import LanguageModel, padded, unpadded
from disco_trl.lm.network import Shortcuts, ShortcutWarning
from disco_trl.lm.packing import pack
from disco_trl.lm.texts import Texts

pytestmark = pytest.mark.filterwarnings("error::disco_trl.lm.network.ShortcutWarning")

PROMPTS = [(A,), (BOS, A, EOS, C, D, A, B), (B, C, D)] * 4
MOE = {"num_experts_per_tok": 2, "num_local_experts": 4}
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {},
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma2": {"final_logit_softcapping": 1.0, "attn_logit_softcapping": 5.0, "sliding_window": 4},
    "mistral": {"sliding_window": 5},
    "cohere": {"logit_scale": 0.5},
    "granite": {"logits_scaling": 3.0},
    "mixtral": MOE,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "phi": {},
    "opt": {"pad_token_id": 0},
    "bloom": {},
    "t5": {},
    "bart": {"pad_token_id": 0},
}


def draw(lm, prompts, seed=0, **options):
    return lm.sample(prompts, lm.uniforms(len(prompts), seed), **options)


def oracle(network, prompts, drawn, temperature=1.0):
    pairs = zip(prompts, unpadded(drawn.ids, drawn.lengths), strict=True)
    return torch.stack([tiny.log_prob(network, prompt, ids, temperature) for prompt, ids in pairs]).float()


def gradient(network):
    found = torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None])
    network.zero_grad()
    return found


def with_lora(network, **settings):
    return get_peft_model(
        network, LoraConfig(**{"r": 2, "target_modules": "all-linear", "init_lora_weights": False, **settings})
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_samples_scores_and_differentiates_exactly(family):
    network = tiny.model(family, **FAMILIES[family])
    if family == "bart":
        network.final_logits_bias.normal_()
    lm = tiny.language_model(network, 6, temperature=0.8)
    drawn = draw(lm, PROMPTS)
    expected = oracle(network, PROMPTS, drawn, 0.8)
    assert lm.shortcuts.head and lm.shortcuts.cache
    torch.testing.assert_close(drawn.log_probs.sum(1), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(lm.score(PROMPTS, drawn.ids, drawn.lengths), drawn.log_probs, atol=1e-4, rtol=0)
    expected.sum().backward()
    wanted = gradient(network)
    for chunk in lm.chunks(PROMPTS, drawn.ids, drawn.lengths):
        lm.differentiate(chunk, drawn.ids, None, None)[0].sum().backward()
    torch.testing.assert_close(gradient(network), wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("change", ["head", "share", "cache", "merge", "fuse", "static", "chunks"])
def test_each_shortcut_equals_the_plain_path(family, change):
    lm = tiny.language_model(with_lora(tiny.model(family)), 9)
    on = dict.fromkeys(["head", "share", "cache", "merge", "fuse", "tape"], True)
    assert lm.shortcuts == Shortcuts(**on, branch=family != "t5")
    fast = draw(lm, PROMPTS)
    if change == "chunks":
        lm.chunk_tokens = 20
    elif (family, change) != ("t5", "static"):
        lm.use(replace(lm.shortcuts, **{change: change == "static"}))
    draw(lm, PROMPTS[1:], seed=1)  # Leaves its state in any buffer that is kept.
    other = draw(lm, PROMPTS)
    assert torch.equal(other.ids, fast.ids)
    torch.testing.assert_close(other.log_probs, fast.log_probs, atol=1e-4, rtol=0)
    torch.testing.assert_close(lm.score(PROMPTS, fast.ids, fast.lengths), fast.log_probs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", [*FAMILIES, "gpt_neo"])
def test_samples_that_share_a_long_prompt_may_fill_a_row_beyond_the_context(family):
    shape = {"attention_types": [[["global"], 2]], "num_heads": 4, "num_layers": 2}
    context = {"n_positions" if family == "gpt2" else "max_position_embeddings": 64}
    network = tiny.model(family, **FAMILIES.get(family, shape), **context)
    lm, prompts = tiny.language_model(network, 5), [(A, B, C) * 19] * 14 + [(D, A) * 20] * 5 + [(C,)] * 2
    drawn = draw(lm, prompts)
    assert lm.shortcuts.branch or family not in ("gpt2", "gpt_neox", "llama", "qwen3", "mixtral")
    torch.testing.assert_close(drawn.log_probs.sum(1), oracle(network, prompts, drawn), atol=1e-4, rtol=0)
    torch.testing.assert_close(lm.score(prompts, drawn.ids, drawn.lengths), drawn.log_probs, atol=1e-4, rtol=0)
    lm.use(Shortcuts())
    assert torch.equal(draw(lm, prompts).ids, drawn.ids)


@pytest.mark.parametrize("family", ["gpt2", "phi", "t5"])
@pytest.mark.parametrize("adapter", [False, True])
def test_long_completions_from_a_large_vocabulary_on_two_threads(monkeypatch, family, adapter):
    monkeypatch.setattr("disco_trl.lm.products._LARGE", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    network = tiny.model(family, vocab_size=4500)
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    network = with_lora(network) if adapter else network
    lm = tiny.language_model(network, 50, stop_ids=range(0, 4500, 40))
    drawn = draw(lm, PROMPTS * 2, slopes=True)
    expected = oracle(network, PROMPTS * 2, drawn)
    assert lm.shortcuts.spread and drawn.ids.max() >= 4096 and drawn.lengths.max() > 40 > drawn.lengths.min()
    torch.testing.assert_close(drawn.log_probs.sum(1), expected, atol=1e-3, rtol=0)
    expected.sum().backward()
    wanted, known = gradient(network), (drawn.log_probs, drawn.slopes)
    for chunk in lm.chunks(PROMPTS * 2, drawn.ids, drawn.lengths):
        lm.differentiate(chunk, drawn.ids, None, known)[0].sum().backward()
    torch.testing.assert_close(gradient(network), wanted, atol=1e-2, rtol=1e-3)
    lm.use(Shortcuts())
    assert torch.equal(draw(lm, PROMPTS * 2).ids, drawn.ids)


@pytest.mark.parametrize("from_decoder", [False, True])
def test_a_frozen_head_gives_its_gradient_without_logits(from_decoder):
    network = with_lora(tiny.model("granite", logits_scaling=3.0))
    lm = tiny.language_model(network, 5, temperature=0.7)
    drawn = draw(lm, PROMPTS, slopes=True)
    oracle(network, PROMPTS, drawn, 0.7).sum().backward()
    wanted, known = gradient(network), (drawn.log_probs, drawn.slopes) if from_decoder else None
    for chunk in lm.chunks(PROMPTS, drawn.ids, drawn.lengths):
        lm.differentiate(chunk, drawn.ids, None, known)[0].sum().backward()
    torch.testing.assert_close(gradient(network), wanted, atol=1e-4, rtol=1e-3)


def test_a_head_that_we_do_not_know_falls_back():
    network = tiny.model(spread=0.02)  # Its logits are so small that the cap shows only on larger ones.
    network.register_forward_hook(
        lambda _, __, output: type(output)({**output, "logits": (output.logits / 30).tanh() * 30})
    )
    assert not tiny.language_model(network).shortcuts.head


def test_masks_are_never_tried_where_they_could_crash_or_pass_for_rounding():
    flash, masks = tiny.model("llama"), []
    AttentionInterface.register("unpadding", lambda *given, **rest: masks.append(given[4]) or attend(*given, **rest))
    AttentionMaskInterface.register("unpadding", AttentionMaskInterface()["sdpa"])
    flash.set_attn_implementation("unpadding")
    mpt = tiny.model("mpt", d_model=32, n_heads=4, n_layers=2).bfloat16()
    for lm in map(tiny.language_model, (flash, mpt)):
        drawn = draw(lm, PROMPTS)
        assert not lm.shortcuts.branch and not any(chunk.tree for chunk in lm.chunks(PROMPTS, drawn.ids, drawn.lengths))
    assert masks and all(mask is None or mask.dtype == torch.bool for mask in masks)  # Ours are additive.


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_in_half_precision_the_checks_allow_rounding_and_no_more(family):
    network = tiny.model(family, vocab_size=200).bfloat16()
    lm = tiny.language_model(network, 8)
    assert lm.shortcuts.head and lm.shortcuts.share and lm.shortcuts.cache and 0 < lm.agreement.noise < 0.02
    for seed in range(8):
        lm.sample(PROMPTS[: 1 + seed], lm.uniforms(1 + seed, seed))
    if family != "t5":
        network.base_model.register_forward_hook(cached_passes_are_off_by(0.1), with_kwargs=True)
        assert not tiny.language_model(network).shortcuts.cache


def cached_passes_are_off_by(size):
    def hook(module, arguments, keywords, output):
        if keywords["use_cache"]:
            output.last_hidden_state += size

    return hook


def test_a_shortcut_that_fails_later_is_dropped_for_every_variant():
    network = tiny.model("llama")
    lm = tiny.language_model(network)
    reference, expected = lm.frozen(), draw(lm, PROMPTS)
    network.model.register_forward_hook(cached_passes_are_off_by(0.1), with_kwargs=True)
    with pytest.warns(ShortcutWarning, match="without the shortcut cache"):
        drawn = draw(lm.variant(), PROMPTS)
    for found in (drawn, draw(lm, PROMPTS), draw(reference, PROMPTS)):
        torch.testing.assert_close(found.log_probs, expected.log_probs, atol=1e-4, rtol=0)
    assert lm.shortcuts.head and lm.shortcuts.share and not reference.shortcuts.cache


def test_a_model_that_disagrees_with_itself_keeps_its_shortcuts_and_says_so():
    network = tiny.model("llama")
    lm = tiny.language_model(network)
    network.model.norm.register_forward_hook(lambda module, inputs, states: states * (1 + states.shape[1] / 4))
    with pytest.warns(UserWarning, match="even with every shortcut off"):
        draw(lm, PROMPTS)
    assert lm.shortcuts.cache


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_small_update_is_not_merged_into_half_precision(autocast):
    network = tiny.model("llama").bfloat16()
    network = with_lora(network.float() if autocast else network)
    for name, parameter in network.named_parameters():
        parameter.data *= 1e-3 if "lora_B" in name else 1
    lm = tiny.language_model(network, precision=autocast)
    drawn = draw(lm, PROMPTS)
    lm.use(replace(lm.shortcuts, merge=False))
    assert torch.equal(draw(lm, PROMPTS).log_probs, drawn.log_probs)


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "4-bit"])
def test_a_fixed_cache_decodes_with_half_precision_copies_that_follow_the_weights(tmp_path, weights):
    tiny.model("gpt2" if weights == "float32" else "llama").save_pretrained(tmp_path)
    options = {"dtype": torch.float32 if weights == "float32" else torch.bfloat16}
    if weights == "4-bit":
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    network = with_lora(AutoModelForCausalLM.from_pretrained(tmp_path, **options))
    lm = tiny.language_model(network, precision=torch.bfloat16 if weights == "float32" else None, stop_ids=())
    lm.use(replace(lm.shortcuts, static=True, merge=False))
    before, uniforms = lm.frozen(), lm.uniforms(len(PROMPTS))
    for name, parameter in network.named_parameters():
        parameter.data *= -2 if "lora_B" in name else 1
    for drawer, other in ((before, lm), (lm, before)):
        drawn = drawer.decode(PROMPTS, uniforms)
        own, stale = (
            (each.score(PROMPTS, drawn.ids, drawn.lengths) - drawn.log_probs).abs() for each in (drawer, other)
        )
        assert lm._halves._kept and own.mean() < 0.02 < stale.mean() / 5


def test_the_checkpoints_generation_settings_do_not_leak():
    network = tiny.model()
    network.generation_config.update(
        do_sample=True,
        temperature=0.1,
        top_p=0.5,
        top_k=2,
        repetition_penalty=3.0,
        min_length=3,
        forced_eos_token_id=EOS,
    )
    before, expected = copy.deepcopy(network.generation_config), tiny.log_probs(network).exp()
    drawn = draw(tiny.language_model(network), [(BOS,)] * 40_000)
    counts = Counter(unpadded(drawn.ids, drawn.lengths))
    assert expected.sum().item() == pytest.approx(1) and counts.keys() <= set(tiny.ALL)
    assert chisquare([counts[ids] for ids in tiny.ALL], expected / expected.sum() * 40_000).pvalue > 1e-3
    assert network.generation_config == before


@pytest.mark.parametrize("size", [100, 256, 700])
def test_a_uniform_model_reaches_every_token(size):
    drawn = draw(tiny.language_model(tiny.model(vocab_size=size, spread=0.0), 1), [(BOS,)] * 50 * size)
    assert chisquare(drawn.ids.flatten().bincount(minlength=size)).pvalue > 1e-3 and len(drawn.ids.unique()) == size
    torch.testing.assert_close(drawn.log_probs, torch.full_like(drawn.log_probs, -math.log(size)))


def test_the_extremes_of_the_uniforms_never_draw_a_forbidden_token():
    logits = torch.full((1, 600), -math.inf).index_fill(1, torch.tensor([300, 310]), 0)
    uniforms = torch.tensor([[0.0, 0.0], [1 - 2**-53] * 2], dtype=torch.float64)
    assert sorted(Head(1.0).sample(logits, torch.tensor([0, 0]), uniforms, False)[0].tolist()) == [300, 310]


def test_every_eos_id_ends_a_completion_and_is_scored():
    network = tiny.model()
    network.generation_config.eos_token_id = [EOS, D]
    drawn = draw(tiny.language_model(network), [(BOS,)] * 500)
    assert {(B, D)} <= set(unpadded(drawn.ids, drawn.lengths)) <= set(tiny.completions(stops=(EOS, D)))
    torch.testing.assert_close(drawn.log_probs.sum(1), oracle(network, [(BOS,)] * 500, drawn), atol=1e-4, rtol=0)


@pytest.mark.parametrize("pad", ["</s>", "a"])
def test_masks_come_from_lengths_and_not_from_the_pad_id(pad):
    network = tiny.model()
    lm = LanguageModel(network, tiny.tokenizer(pad_token=pad), 3)
    rows, prompt = [(A, EOS), (A, A, B)], (EOS, A, EOS)
    scores = lm.score([prompt] * 2, *padded(rows, 3))
    assert scores[0, 2] == 0 and lm.encode(["</s> a </s>"])[0].ids == prompt
    torch.testing.assert_close(scores.sum(1).double(), tiny.log_probs(network, prompt, rows), atol=1e-4, rtol=0)


def test_ids_beyond_the_tokenizer_are_kept_but_have_no_text():
    network = tiny.model(vocab_size=16)
    lm = tiny.language_model(network)
    drawn = draw(lm, [(BOS,)] * 100)
    assert drawn.ids.max() > 5 and Texts(lm).text(lm.encode([""])[0], [A, 14, B]) == "a b"
    torch.testing.assert_close(drawn.log_probs.sum(1), oracle(network, [(BOS,)] * 100, drawn), atol=1e-4, rtol=0)


@pytest.mark.parametrize("frozen", [False, True])
def test_bfloat16_logits_are_upcast_before_the_softmax(frozen):
    network = tiny.model(vocab_size=1000, spread=0.0, n_positions=520).bfloat16().requires_grad_(not frozen)
    scores = tiny.language_model(network, 512).score([(BOS,)], *padded([[A] * 512], 512))
    assert scores.double().sum().item() == pytest.approx(-3536.77, abs=0.01)


def test_centring_the_head_keeps_half_precision_accurate():
    network = tiny.model("llama").requires_grad_(False)
    network.lm_head.weight += 30  # A shift that the softmax ignores, like GPT-2's logits near -100.
    lm = tiny.language_model(network, precision=torch.bfloat16)
    drawn = draw(lm, PROMPTS)
    assert not lm.exact and (drawn.log_probs.sum(1) - oracle(network, PROMPTS, drawn)).abs().max() < 0.1


@pytest.mark.parametrize(("spread", "chosen"), [(0.05, torch.bfloat16), (1.0, None)])
def test_half_precision_is_used_only_where_its_error_is_small(monkeypatch, spread, chosen):
    monkeypatch.setattr("disco_trl.lm.checks._WORTH_HALVING", 0)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert (
        tiny.language_model(tiny.model("llama", vocab_size=500, spread=spread), precision="auto").shortcuts.autocast
        == chosen
    )


@pytest.mark.parametrize(
    "network",
    [
        lambda: tiny.model("t5", dropout_rate=0.5),
        lambda: tiny.model("bart", dropout=0.5, attention_dropout=0.5, activation_dropout=0.5, decoder_layerdrop=0.5),
        lambda: with_lora(tiny.model("llama", attention_dropout=0.5), lora_dropout=0.5),
    ],
)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_never_reaches_a_score(network, checkpointing):
    network = network()
    lm = tiny.language_model(network)
    drawn = draw(lm, PROMPTS)
    if checkpointing:
        network.gradient_checkpointing_enable()
    network.train()
    assert torch.equal(draw(lm, PROMPTS).ids, drawn.ids)
    network.train()
    with lm.differentiable():
        for chunk in lm.chunks(PROMPTS, drawn.ids, drawn.lengths):
            found = lm.differentiate(chunk, drawn.ids, None, None)[0]
            torch.testing.assert_close(found, drawn.log_probs[chunk.sample, chunk.position], atol=1e-4, rtol=0)


def test_there_is_exactly_one_bos():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.chat_template = (
        "<s> {% for turn in messages %}{{ turn.content }} {% endfor %}{{ 'd' * add_generation_prompt }}"
    )
    encode = LanguageModel(tiny.model(), tokenizer, 3).encode
    found = encode(
        ["a", "<s> a", "", [{"role": "user", "content": "a"}], {"input_ids": [9, A], "attention_mask": [0, 1]}]
    )
    assert [prompt.ids for prompt in found] == [(BOS, A), (BOS, A), (BOS,), (BOS, A, D), (A,)]


def test_a_long_prompt_is_refused_or_truncated_as_declared():
    network, prompt = tiny.model(n_positions=16), "<s> " + "a " * 12 + "b"
    with pytest.raises(ValueError, match="14 tokens.*room for 12.*max_prompt_length"):
        tiny.language_model(network, 4).encode([prompt])
    assert tiny.language_model(network, 4, max_prompt_length=3).encode([prompt])[0].ids == (BOS, A, B)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "'prompt' or 'input_ids'"),
        ({"prompt": None}, "not None"),
        ({"prompt": [{"role": "user", "content": "a"}]}, "no chat template"),
        ({"input_ids": [6]}, "outside the model's 6"),
        ({"prompt": "a", "completions": "b"}, "Rename"),
    ],
)
def test_bad_prompts_name_their_fault(row, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LanguageModel(tiny.model(), tiny.tokenizer(), 3).encode([row])


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1), st.integers(0, 20))
def test_each_packed_node_sees_exactly_its_own_prefix(sequences, width):
    rows = pack(np.zeros(len(sequences), int), np.array([[*ids, *[-1] * (6 - len(ids))] for ids in sequences]), width)
    for sequence, row, path in zip(sequences, rows.row, rows.paths, strict=True):
        tokens, depths, ends = rows.padded(np.array([row]))[:, 0]
        assert len(tokens) <= width or np.array_equal(depths, np.arange(len(depths)))
        for depth, node in enumerate(path[: len(sequence)]):
            seen = tuple(tokens[j] for j in range(node + 1) if node < ends[j])
            assert seen == sequence[: depth + 1] and depths[node] == depth
    prefixes = {ids[:end] for ids in sequences for end in range(1, len(ids) + 1)}
    assert len(prefixes) > width or rows.nodes.shape[1] == len(prefixes)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_large_batch_is_packed_in_slabs(monkeypatch, family):
    lm = tiny.language_model(tiny.model(family), 6)
    drawn = draw(lm, PROMPTS)
    monkeypatch.setattr("disco_trl.lm.scoring._SLAB", 20)
    torch.testing.assert_close(lm.score(PROMPTS, drawn.ids, drawn.lengths), drawn.log_probs, atol=1e-4, rtol=0)


def test_trls_private_names_exist():
    assert all(callable(getattr(_trl, name)) for name in _trl.__all__)
    assert hasattr(_trl.BaseTrainer, "_send_telemetry") and hasattr(_trl.vllm_generation(), "sync_weights")
