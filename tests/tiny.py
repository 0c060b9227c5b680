"""Tiny random models, and an oracle that enumerates their completions with no padding and no shared prefixes."""

import itertools
import math

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
)

from disco_trl import DistributionalTrainer, GDCConfig, scorers
from disco_trl.lm.checks import choose_shortcuts
from disco_trl.lm.model import LanguageModel

WORDS = ["<s>", "</s>", "a", "b", "c", "d"]
BOS, EOS, A, B, C, D = range(6)
HAS = {word: scorers.Keywords([word]) for word in "abcd"}

_DECODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER |= {"num_key_value_heads": 2, "head_dim": 8}
SHAPES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": BOS},
    "bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    | {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "decoder_start_token_id": BOS},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "gpt_neox": {key: _DECODER[key] for key in list(_DECODER)[:4]},
    "opt": {
        "hidden_size": 32,
        "ffn_dim": 64,
        "word_embed_proj_dim": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    },
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def tokenizer(words=WORDS, **special):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token=words[-1]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    return PreTrainedTokenizerFast(tokenizer_object=core, **{"bos_token": "<s>", "eos_token": "</s>", **special})


def model(kind="gpt2", seed=0, vocab_size=6, spread=0.15, auto=None, **settings):
    """Weights are large enough for the model to be far from uniform, and to depend on its context."""
    ids = {"vocab_size": vocab_size, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    config = AutoConfig.for_model(kind, **{**SHAPES.get(kind, _DECODER), **ids, **settings})
    torch.manual_seed(seed)
    built = (auto or (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM)).from_config(config)
    for name, parameter in built.named_parameters():
        if parameter.dim() > 1 and "A_log" not in name:
            parameter.data.normal_(0, spread)
    return built.eval()


def language_model(network, length=3, precision=None, words=WORDS, **settings):
    lm = LanguageModel(network, tokenizer(words), length, **settings)
    choose_shortcuts(lm, precision)
    return lm


def log_prob(network, prompt, completion, temperature=1.0):
    """The model's own forward pass. Differentiable."""
    return _of_one_length(network, prompt, [completion], temperature)[0]


def _of_one_length(network, prompt, rows, temperature):
    if network.config.is_encoder_decoder:
        inputs = {"input_ids": [list(prompt)] * len(rows), "decoder_input_ids": [[BOS, *row[:-1]] for row in rows]}
    else:
        inputs = {"input_ids": [[*prompt, *row[:-1]] for row in rows]}
    logits = network(**{name: torch.tensor(ids) for name, ids in inputs.items()}).logits[:, -len(rows[0]) :]
    return (logits.double() / temperature).log_softmax(2).gather(2, torch.tensor(rows)[..., None]).sum((1, 2))


def completions(length=3, stops=(EOS,), vocabulary=6):
    """Every completion: those that end at their first stop token, and those cut by the cap."""
    cut = (
        ids[: next((i + 1 for i, token in enumerate(ids) if token in stops), length)]
        for ids in itertools.product(range(vocabulary), repeat=length)
    )
    return sorted(set(cut))


ALL = completions()


@torch.no_grad()
def log_probs(network, prompt=(BOS,), space=ALL, temperature=1.0):
    found = {}
    for length in set(map(len, space)):
        rows = [tuple(ids) for ids in space if len(ids) == length]
        found.update(zip(rows, _of_one_length(network.eval(), prompt, rows, temperature), strict=True))
    return torch.stack([found[tuple(ids)] for ids in space])


def has(token, space=ALL):
    return torch.tensor([token in ids for ids in space], dtype=torch.float64)


def count(token, space=ALL):
    return torch.tensor([ids.count(token) for ids in space], dtype=torch.float64)


def exact_target(log_as, features=(), moments=(), allowed=None, bonus=0.0):
    """log p for each prompt's log a, with one λ for their average, and that λ. Newton's method, apart from our fit."""
    base = torch.stack(list(log_as)) + bonus
    base = base if allowed is None else base.masked_fill(allowed == 0, -math.inf)
    phi = torch.stack(list(features), 1) if len(features) else torch.zeros(base.shape[1], 0).double()
    lambdas = torch.zeros(phi.shape[1]).double()
    for _ in range(100 * len(lambdas)):
        p = (base + phi @ lambdas).softmax(1)
        centred = phi - (p @ phi)[:, None]
        covariance = torch.einsum("cx,cxi,cxj->ij", p, centred, centred) / len(p)
        lambdas += torch.linalg.solve(covariance, torch.tensor(moments) - (p @ phi).mean(0)).clamp(-1, 1)
    return (base + phi @ lambdas).log_softmax(1), lambdas


def kl(log_p, log_q):
    return float(torch.where(log_p.isfinite(), log_p.exp() * (log_p - log_q), 0).sum(-1).mean())


def trainer(folder, network=None, prompts=None, arguments=None, words=WORDS, **config):
    quiet = {"max_completion_length": 3, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    built = DistributionalTrainer(
        GDCConfig(str(folder), **{**quiet, **config}),
        tokenizer(words),
        model() if network is None else network,
        train_dataset=prompts,
        **(arguments or {}),
    )
    built.remove_callback(PrinterCallback)
    return built
