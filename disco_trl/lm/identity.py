"""Record which model a distribution is, and check another against that record."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from .model import LanguageModel


def identify(lm: LanguageModel) -> dict[str, Any]:
    """Name, revision and a fingerprint. Names alone mislead: folders move and change, and repositories have aliases."""
    if lm.identity is None:
        base = lm.network.base
        name, revision = base.config._name_or_path, None
        if name and not Path(name).exists() and name.count("/") <= 1:
            cached = try_to_load_from_cache(name, "config.json", revision=getattr(base, "loaded_revision", None))
            revision = Path(cached).parent.name if isinstance(cached, str) else None
        quantization = getattr(base.config, "quantization_config", None) if hasattr(base, "hf_quantizer") else None
        tokens = torch.arange(1, 17).reshape(8, 2) * 7919 % lm.network.vocabulary
        plain = lm.variant()
        plain.use(replace(lm.shortcuts, autocast=None))
        scores = plain.score([(int(token),) for token in tokens[:, 1].flip(0)], tokens, torch.full((8,), 2))
        lm.identity = {
            "name": name,
            "revision": revision,
            "quantization": quantization.to_dict() if quantization is not None else None,
            "float32": lm.network.is_float32,
            "fingerprint": [round(value, 5) for value in scores.flatten().tolist()],
        }
    return lm.identity


def check_identity(lm: LanguageModel, record: Mapping[str, Any]) -> None:
    found = identify(lm)
    gap = float((torch.tensor(found["fingerprint"]) - torch.tensor(record["fingerprint"])).abs().mean())
    # Rounding moves the fingerprint as much as a light tuning does, so in fewer bits the labels must agree too.
    revisions = {found["revision"], record["revision"]} - {None}
    labelled_alike = Path(found["name"]).name == Path(record["name"]).name and len(revisions) <= 1
    rounded = not (found["float32"] and record["float32"])
    if not gap <= (0.5 if rounded and labelled_alike else 5e-3):
        raise ValueError(
            f"The target was made for the base model {record['name']!r} (revision {record['revision']}), but "
            f"{found['name']!r} (revision {found['revision']}) differs from it by {gap:.3g} nats per token. Pass the "
            "model that training started from, with any adapter that it had then, and not the tuned policy."
        )
