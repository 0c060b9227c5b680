"""Open what was just saved, and compare it with the live policy.

This costs one copy of the model in host memory, and one forward pass of 32 tokens on the CPU.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.distributed.fsdp import FSDPModule
from transformers.integrations import deepspeed
from transformers.utils import logging

from .adapters import SavedAdapter
from .export import cpu_attention, on_plain_copy
from .identity import EXACT, ROUNDED, logits_of, sample_of
from .loading import load_model, make_exact
from .network import Network


class MismatchError(ValueError):
    """The saved files load as another model than the one that was trained."""


@contextmanager
def aside_from_training() -> Iterator[None]:
    """Build a model in this process alone, and leave the random state as it was."""
    zero = deepspeed._hf_deepspeed_config_weak_ref and deepspeed._hf_deepspeed_config_weak_ref()
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # PEFT repeats what it said of the live model.
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        if zero:  # ZeRO-3 would partition it, and wait for the other processes.
            deepspeed.unset_hf_deepspeed_config()
            stack.callback(deepspeed.set_hf_deepspeed_config, zero)
        yield


def check_saved(live: Network, folder: Path, merged: bool = False) -> None:
    """Raise `MismatchError` unless `folder` gives `live`'s next-token distributions. `live` holds all its weights."""
    needed = live.base.num_parameters() * live.base.dtype.itemsize
    if needed > psutil.virtual_memory().available:  # The system would kill the run, and the save with it.
        return warnings.warn(f"This save is unchecked: that needs {needed / 2**30:.1f} GiB of memory.", stacklevel=2)
    # The last ids are any added tokens.
    ids = torch.cat([torch.arange(1, 25) * 7919, -torch.arange(1, 9)]).remainder(live.vocabulary).reshape(8, 4).T
    live.model.eval()
    expected = logits_of(live, ids).log_softmax(2)
    try:
        with aside_from_training():
            saved, from_disk = _reopen(live, folder)
        make_exact(saved.model)
        found = logits_of(saved, ids).log_softmax(2)
    except Exception as error:
        raise MismatchError(f"opening it raises {type(error).__name__} ({str(error)[:300]})") from error
    if expected.shape != found.shape:
        raise MismatchError(f"it has {found.shape[2]} tokens, and the policy has {expected.shape[2]}")
    gap = float(torch.where(expected.isfinite(), expected.exp() * (expected - found).abs(), 0).sum(2).mean())
    if not gap <= (EXACT if saved.is_float32 and not _rounds(live) else ROUNDED):
        raise MismatchError(f"its log-probabilities differ from the policy's by {gap:.3g} nats per token")
    if from_disk and not merged and (name := _changed_weight(live, saved)):
        raise MismatchError(f"its {name} differs from the policy's")


def _reopen(live: Network, folder: Path) -> tuple[Network, bool]:
    """The saved model, and whether all of its weights came from files."""
    base, adapter = live.base, SavedAdapter.find(str(folder), {})
    quantizer = getattr(base, "hf_quantizer", None)
    bitsandbytes = quantizer is not None and quantizer.quantization_config.quant_method == "bitsandbytes"

    def load(name: str, **options: Any) -> Any:
        if quantizer is not None and not bitsandbytes:  # Such kernels may need the accelerator.
            return load_model(name, {"device_map": {"": live.device}, **options})
        return type(base).from_pretrained(name, **cpu_attention(base), **options)

    if adapter is None:
        return Network(load(str(folder), dtype="auto")), True
    # Quantizing a large model again on a CPU, or decomposing it again, would take longer than many runs.
    starts = {getattr(config, "init_lora_weights", None) for config in adapter.configs.values()}
    if adapter.base and not bitsandbytes and not starts & {"pissa", "olora"}:
        with suppress(OSError):  # The base is no longer where it was.
            stored = load(adapter.base, dtype=base.dtype, revision=adapter.revision, local_files_only=True)
            return Network(adapter.attach(adapter.resized(stored))), True
    return Network(on_plain_copy(adapter, live.model, base.dtype)), False


def _rounds(live: Network) -> bool:
    """Accelerate and FSDP can each make a float32 model compute in fewer bits, and so can a GPU."""
    mixed = hasattr(live.model, "_original_forward") or any(isinstance(m, FSDPModule) for m in live.model.modules())
    tf32 = live.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return mixed or tf32 or not live.computes_in_float32


def _changed_weight(live: Network, saved: Network) -> str | None:
    """Rounding can hide a small difference in scores, but not in a sample of each weight."""
    theirs = dict(saved.base.named_parameters())
    if any(
        isinstance(getattr(c, "init_lora_weights", 0), str) for c in getattr(live.model, "peft_config", {}).values()
    ):
        theirs = {name: weight for name, weight in theirs.items() if "base_layer" not in name}  # It may be recomputed.
    for name, weight in live.base.named_parameters():
        other = theirs.get(name)
        if (
            type(weight) is torch.nn.Parameter
            and other is not None
            and other.shape == weight.shape
            and not weight.is_meta
        ):
            ours, stored = sample_of(weight), sample_of(other)
            coarser = min(ours.dtype, stored.dtype, key=lambda dtype: dtype.itemsize)
            if not torch.equal(ours.to(coarser), stored.to(coarser)):
                return name
    return None
