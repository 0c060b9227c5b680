"""Record which model a distribution is, and check another against that record."""

from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import PreTrainedModel

from ..kinds import Fields, Record
from .kinds import Model
from .network import Network
from .places import absolute, is_local

if TYPE_CHECKING:
    from .model import LanguageModel

# In nats per token: what float32 kernels may differ by, and what fewer bits may.
EXACT, ROUNDED = 5e-3, 0.5


def origin(base: PreTrainedModel) -> tuple[str, str | None]:
    """The name and revision that load this model again, with the adapter that it was loaded with."""
    name, revision = getattr(
        base, "loaded_adapter", (base.config._name_or_path, getattr(base, "loaded_revision", None))
    )
    return absolute(name), revision


def _probe(vocabulary: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Eight prompts of one token, and their completions of two."""
    tokens = torch.arange(1, 17).reshape(8, 2) * 7919 % vocabulary
    return tokens[:, 1].flip(0), tokens


@torch.no_grad()
def logits_of(network: Network, ids: torch.Tensor) -> torch.Tensor:
    """After each of `ids`, by the model's own forward pass. An encoder reads the first, in the decoder's place."""
    inputs = {"input_ids": (ids := ids.to(network.device))}
    if network.is_encoder_decoder:
        start = torch.full_like(ids[:, :1], network.decoder_start)
        inputs = {"input_ids": ids[:, :1], "decoder_input_ids": torch.cat([start, ids[:, 1:]], 1)}
    return network(False, attention_mask=torch.ones_like(inputs["input_ids"]), **inputs)[0].float().cpu()


def sample_of(weight: torch.Tensor) -> torch.Tensor:
    """About a thousand of its values, evenly spread."""
    return weight.detach().flatten()[:: weight.numel() // 1021 + 1].cpu()


def _weights_digest(base: PreTrainedModel) -> str | None:
    """The same in float32 and bfloat16, on any device, and under a new adapter. None if it was loaded with one."""
    if hasattr(base, "loaded_adapter") or any(weight.is_meta for weight in base.parameters()):
        return None
    adapters = set(getattr(base, "peft_config", ()))
    own = (weight for name, weight in base.named_parameters() if adapters.isdisjoint(name.split(".")))
    samples = {sample_of(weight).bfloat16().float().numpy().tobytes() for weight in own}
    return sha256(b"".join(sorted(samples))).hexdigest()[:32]


def identify(lm: LanguageModel) -> Record:
    """Name, revision and a fingerprint. Names alone mislead: folders move and change, and repositories have aliases."""
    if lm.identity is None:
        base = lm.network.base
        name, asked = origin(base)
        revision = None
        if name and not is_local(name):
            file = "adapter_config.json" if hasattr(base, "loaded_adapter") else "config.json"
            cached = try_to_load_from_cache(name, file, revision=asked)
            revision = Path(cached).parent.name if isinstance(cached, str) else None
        quantization = getattr(base.config, "quantization_config", None) if hasattr(base, "hf_quantizer") else None
        prompts, tokens = _probe(lm.network.vocabulary)
        plain = lm.variant()
        plain.use(replace(lm.shortcuts, autocast=None))
        scores = plain.score([(int(token),) for token in prompts], tokens, torch.full((8,), 2))
        with lm.running():
            weights = _weights_digest(base)
        lm.identity = {
            "name": name,
            "revision": revision,
            "quantization": quantization.to_dict() if quantization is not None else None,
            "float32": lm.network.is_float32,
            "weights": weights,
            "fingerprint": [round(value, 5) for value in scores.flatten().tolist()],
        }
    return lm.identity


def _gap(found: Fields, record: Fields) -> float | None:
    """How far two models differ, or None if they are one."""
    gap = float((torch.tensor(found["fingerprint"]) - torch.tensor(record["fingerprint"])).abs().mean())
    # Rounding moves the fingerprint as much as a light tuning does, so in fewer bits weights or labels must agree too.
    revisions = {found["revision"], record["revision"]} - {None}
    labelled_alike = Path(found["name"]).name == Path(record["name"]).name and len(revisions) <= 1
    same_weights = found["weights"] is not None and found["weights"] == record.get("weights")
    rounded = not (found["float32"] and record["float32"])
    return None if gap <= (ROUNDED if rounded and (same_weights or labelled_alike) else EXACT) else gap


def is_base_of(model: Model, saved: Fields) -> bool:
    """Whether a bare model is the base of a saved target."""
    network = Network(model)
    prompts, tokens = _probe(network.vocabulary)
    logits = logits_of(network, torch.stack([prompts, tokens[:, 0]], 1)) / saved["declaration"]["temperature"]
    scores = logits.log_softmax(2).gather(2, tokens[..., None]).flatten().tolist()
    found = {"name": model.config._name_or_path, "revision": None, "float32": network.is_float32}
    return _gap({**found, "weights": _weights_digest(model), "fingerprint": scores}, saved["base_model"]) is None


def check_identity(lm: LanguageModel, record: Fields) -> None:
    found = identify(lm)
    if (gap := _gap(found, record)) is not None:
        raise ValueError(
            f"The target was made for the base model {record['name']!r} (revision {record['revision']}), but "
            f"{found['name']!r} (revision {found['revision']}) differs from it by {gap:.3g} nats per token. Pass the "
            "model that training started from, with any adapter that it had then, and not the tuned policy."
        )
