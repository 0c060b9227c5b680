"""Where a model goes, and in what precision."""

import copy
import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from accelerate import PartialState
from transformers import BitsAndBytesConfig, PretrainedConfig
from transformers.quantizers import AutoQuantizationConfig

_HALVES = (torch.bfloat16, torch.float16)


def gpu_module(device: torch.device) -> ModuleType | None:
    """`torch.cuda`, or its like for another backend with CUDA's graphs, streams and allocator. Otherwise None."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "CUDAGraph") else None


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)`. From the host's ordinary memory, that would wait for all that the GPU has yet to do."""
    if tensor.is_cpu and gpu_module(device):
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def take(values: torch.Tensor, *index: torch.Tensor) -> torch.Tensor:
    """`values[index]`, for the host's indices or one mask of its, without waiting for the device."""
    if not values.is_cpu and index[0].dtype == torch.bool:
        index = index[0].nonzero(as_tuple=True)
    return values[tuple(upload(each, values.device) for each in index)]


@contextmanager
def any_shape() -> Iterator[None]:
    """Without cuDNN's attention, which recent GPUs prefer. It builds a plan for each shape, and ours seldom repeat."""
    earlier = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(earlier)


def workplace() -> torch.device:
    """Where to do a step's arithmetic on states and options: this process's GPU, or else the host."""
    return device if gpu_module(device := process_device()) else torch.device("cpu")


def process_device() -> torch.device:
    """This process's device. Creating Accelerate's state here would fix it before a trainer's config can."""
    if PartialState._shared_state:
        return PartialState().device
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def is_movable(model: torch.nn.Module) -> bool:
    """Quantized models, and those with a device map, must stay where they were loaded."""
    return not (getattr(model, "is_quantized", False) or getattr(model, "hf_device_map", None))


def with_defaults(given: Mapping[str, Any], config: PretrainedConfig, frozen: bool) -> dict[str, Any]:
    """`from_pretrained`'s keywords, with a `dtype` and a `device_map`.

    On a GPU, a half-precision checkpoint stays as it is if its own weights are `frozen`, and a quantized model computes
    in half precision. All else is float32: a CPU is slow at halves, and they would round an optimizer's steps away.
    """
    options = {name: value for name, value in given.items() if value is not None}
    if "torch_dtype" in options:
        options.setdefault("dtype", options.pop("torch_dtype"))
    quantization = options.get("quantization_config")
    if isinstance(quantization, Mapping):
        quantization = options["quantization_config"] = AutoQuantizationConfig.from_dict(dict(quantization))
    if isinstance(quantization, BitsAndBytesConfig) and importlib.util.find_spec("bitsandbytes") is None:
        raise ImportError("Quantized models need the `quantization` extra: pip install bitsandbytes")
    quantized = quantization is not None or hasattr(config, "quantization_config")
    quantized = quantized and not getattr(quantization, "dequantize", False)
    places = options.setdefault("device_map", {"": process_device()} if quantized else None)
    on_host = {*map(str, places.values() if isinstance(places, Mapping) else [places])} == {"cpu"}
    gpu = None if on_host else gpu_module(process_device())
    if "dtype" not in options:
        options["dtype"] = torch.float32
        if gpu and config.dtype in _HALVES and (frozen or quantized):
            options["dtype"] = config.dtype
        elif gpu and quantized and gpu.is_bf16_supported(including_emulation=False):
            options["dtype"] = torch.bfloat16
    dtype = config.dtype if options["dtype"] == "auto" else options["dtype"]
    if isinstance(dtype, str):
        if dtype not in ("float32", "bfloat16", "float16"):
            raise ValueError(f"dtype={dtype!r} is not 'auto', 'float32', 'bfloat16' or 'float16'.")
        dtype = options["dtype"] = getattr(torch, dtype)
    # bitsandbytes would otherwise widen each layer's half-precision input and its weights, at several times the cost.
    if gpu and dtype in _HALVES and getattr(quantization, "bnb_4bit_compute_dtype", None) == torch.float32:
        options["quantization_config"] = copy.copy(quantization)
        options["quantization_config"].bnb_4bit_compute_dtype = dtype
    return options
