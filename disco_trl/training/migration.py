"""What both of the fronts for other libraries' scripts need."""

import copy
import functools
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import Field
from typing import Any, ClassVar, Self

import torch
from accelerate import PartialState

from ..lm.kinds import Model

# Training arguments that transformers or TRL once took, and what to do now.
_RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "warmup_ratio": "warmup_steps, which is a share of the run if below 1",
    "no_cuda": "use_cpu",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "push_to_hub_token": "hub_token",
    "push_to_hub_model_id": "hub_model_id",
    "push_to_hub_organization": "hub_model_id",
    "adafactor": "optim='adafactor'",
    "torchdynamo": "torch_compile_backend",
    "dispatch_batches": "accelerator_config",
    "split_batches": "accelerator_config",
    "fsdp_min_num_params": "fsdp_config",
    "fsdp_transformer_layer_cls_to_wrap": "fsdp_config",
    "logging_dir": "the environment variable TENSORBOARD_LOGGING_DIR",
    "non_eos_penalty": "missing_eos_penalty of disco_trl.ppo.PPOConfig, which lowers the score and does not replace it",
    "penalty_reward_value": "missing_eos_penalty of disco_trl.ppo.PPOConfig",
}
_GONE = """overwrite_output_dir save_safetensors group_by_length include_tokens_per_second include_inputs_for_metrics
    jit_mode_eval use_ipex use_mps_device half_precision_backend fp16_backend fp16_opt_level tpu_num_cores
    tpu_metrics_debug past_index ray_scope mp_parameters use_legacy_prediction_loop sanity_check""".split()
_ADVICE = {name: f"Use {new}." for name, new in _RENAMED.items()} | dict.fromkeys(_GONE, "Leave it out.")
_ADVICE["router_aux_loss_coef"] = "The router's auxiliary loss is not applied. Leave it out."


class ExplainsRemoved:
    """Makes a dataclass say what became of an argument that an older release took.

    The check is in `__new__`, since `dataclass` gives each subclass an `__init__` of its own.
    """

    __dataclass_fields__: ClassVar[dict[str, Field]]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        if removed := [name for name in kwargs if name in _ADVICE and name not in cls.__dataclass_fields__]:
            raise TypeError(" ".join(f"{cls.__name__} does not take {name}. {_ADVICE[name]}" for name in removed))
        return super().__new__(cls)


def check_objective(name: str, beta: float, gamma: float) -> None:
    if not beta > 0:
        raise ValueError(f"{name}={beta} leaves no target: a·exp(r/β) needs β > 0. Use a small one, such as 0.01.")
    if gamma != 1:
        raise ValueError(f"gamma={gamma} discounts the reward, and no distribution is that optimum. Use gamma=1.")


def warn_unused(config: object, names: Sequence[str], others: Sequence[str] = ()) -> None:
    """Name those fields that are not at their defaults, and the `others`."""
    if changed := [*(name for name in names if getattr(config, name) != getattr(type(config), name)), *others]:
        warnings.warn(f"These settings are accepted but unused: {', '.join(changed)}.", stacklevel=4)


def name_other_generation(fields: Sequence[str], style: str, module: str) -> Callable[[Any], Any]:
    """Make a config answer the other generation's fields with the right import."""

    def decorate(cls: Any) -> Any:
        original = cls.__init__

        @functools.wraps(original)
        def checked(self: Any, *args: object, **kwargs: object) -> None:
            if mixed := [name for name in kwargs if name in fields]:
                raise TypeError(
                    f"{mixed[0]} belongs to {style} scripts. Import PPOConfig and PPOTrainer from {module}."
                )
            original(self, *args, **kwargs)

        cls.__init__ = checked
        return cls

    return decorate


def create_reference_model(model: Model, num_shared_layers: int | None = None, pattern: str | None = None) -> Model:
    """A frozen copy. With `num_shared_layers`, everything under that layer is frozen in `model`, and stored once."""
    shared = freeze_lower_layers(model, num_shared_layers, pattern)
    return copy.deepcopy(model, {id(parameter): parameter for parameter in shared}).requires_grad_(False).eval()


def freeze_lower_layers(model: Model, layers: int | None, pattern: str | None = None) -> list[torch.nn.Parameter]:
    if layers is None:
        return []
    named = list(model.named_parameters())
    marker = re.escape(pattern.format(layer=layers)) if pattern else rf"\.(h|layers|block)\.{layers}\."
    first = next((index for index, (name, _) in enumerate(named) if re.search(marker, name)), None)
    if first is None:
        raise ValueError(f"num_shared_layers={layers}, but the model has no layer {layers} to start training from.")
    return [parameter.requires_grad_(False) for _, parameter in named[:first]]


def get_kbit_device_map() -> dict[str, int] | None:
    """The device map that puts a quantized model on this process's accelerator."""
    return {"": PartialState().local_process_index} if torch.accelerator.is_available() else None
