"""Gather the weights that FSDP2 or DeepSpeed has sharded, so that processes may run unequal numbers of passes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import FSDPModule

from .._trl import add_hooks, remove_hooks


def is_sharded(accelerator: Accelerator) -> bool:
    return accelerator.distributed_type in ("FSDP", "DEEPSPEED")


@contextmanager
def whole(*models: nn.Module) -> Iterator[None]:
    """Each process holds all the weights of these models, which may be bare or wrapped."""
    with ExitStack() as stack:
        for model in models:
            modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
            if modules:
                stack.enter_context(_unsharded(modules))
            elif any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
                stack.enter_context(_gathered(model))
        yield


@contextmanager
def _unsharded(modules: list[Any]) -> Iterator[None]:
    # FSDP2 can set `reshard_after_forward`, but has no public way to read it back.
    modules[0]._get_fsdp_state()._lazy_init()
    groups = [group for module in modules if (group := module._get_fsdp_state()._fsdp_param_group) is not None]
    earlier = [group.post_forward_mesh_info for group in groups]
    try:
        for group in groups:
            group.post_forward_mesh_info = None
        for module in modules:
            module.unshard()
        yield
    finally:
        for group, setting in zip(groups, earlier, strict=True):
            group.post_forward_mesh_info = setting
        for module in modules:
            module.reshard()


@contextmanager
def _gathered(model: nn.Module) -> Iterator[None]:
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())), _unsynchronised(model):
        remove_hooks(model)
        try:
            yield
        finally:
            add_hooks(model)


@contextmanager
def _unsynchronised(engine: Any) -> Iterator[None]:
    """`remove_hooks` leaves one, with which ZeRO-3 waits for all processes at the start of each pass."""
    optimizer = getattr(engine, "optimizer", None)
    handle = getattr(getattr(optimizer, "parameter_offload", optimizer), "fwd_pre_hook", None)
    if handle is None:  # DeepSpeed has not wrapped the model yet.
        yield
        return
    hooks = handle.hooks_dict_ref()
    hook, hooks[handle.id] = hooks[handle.id], lambda *_: None
    try:
        yield
    finally:
        hooks[handle.id] = hook
