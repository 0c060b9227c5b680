"""TRL's `GRPOConfig`, as a `GDCConfig`."""

import copy
import json
import math
import os
from dataclasses import dataclass, fields
from typing import Any, Self

import trl

from ..training.config import GDCConfig, option
from ..training.migration import warn_unused
from ..training.older import OlderArguments

# Of the fields that only TRL has, those that take effect, or ask for what always holds here. Any other is unused.
_HONOURED = {
    *("generation_batch_size", "steps_per_generation", "num_generations_eval", "generation_kwargs"),
    *("trust_remote_code", "disable_dropout", "vllm_server_host", "vllm_server_port", "vllm_max_model_len"),
    *("vllm_importance_sampling_correction", "vllm_importance_sampling_clip_max", "vllm_importance_sampling_cap"),
}
_UNUSED_BY_TRL = (
    *("use_liger_loss", "wandb_log_unique_prompts"),
    *("vllm_device", "vllm_dtype", "vllm_enable_prefix_caching"),
)
_GUIDED = "it changes what vLLM can write, but not the target. Make the pattern a reward, or put it in constraints"
_REFUSED = {
    "max_tool_calling_iterations": "tools and multi-turn environments are not supported",
    "vllm_structured_outputs_regex": _GUIDED,
    "vllm_guided_decoding_regex": _GUIDED,
    "log_completions_hub_repo": "completions are not uploaded. log_completions prints them, and sends them to wandb",
}
# Keys of `generation_kwargs`: those that are also fields, and those that would only reshape the sampler.
_GENERATION_FIELDS = {
    "temperature": "temperature",
    "max_new_tokens": "max_completion_length",
    "max_tokens": "max_completion_length",
    "eos_token_id": "eos_token_id",
}
_GENERATION_UNUSED = {"top_p", "top_k", "min_p", "repetition_penalty", "do_sample", "use_cache", "pad_token_id", "seed"}


@dataclass(repr=False)
class GRPOConfig(OlderArguments, trl.GRPOConfig):
    """A `GDCConfig` with every field of TRL's `GRPOConfig`, and its defaults. Add `features` and `moments` freely."""

    _VALID_DICT_FIELDS = list(dict.fromkeys([*GDCConfig._VALID_DICT_FIELDS, *trl.GRPOConfig._VALID_DICT_FIELDS]))

    beta: float = option(0.0, "The KL coefficient. At 0, the target keeps only each prompt's best completions.")
    skip_none_rewards: bool = option(True, "Let a reward be None, which leaves it out of that completion's sum.")
    max_completion_length: int = option(512, "The length cap, in tokens.")
    num_generations: int = option(8, "Completions per prompt.")
    max_recoveries: int | None = option(None, "Rollbacks of a diverging run before it stops. Unset, none is made.")
    eval_samples: int = option(None, "Samples in each evaluation. Unset: max_pass_k for each prompt, up to 1,024.")
    max_pass_k: int = option(None, "The largest k of pass@k. Unset: num_generations_eval, or num_generations.")
    learning_rate: float = option(1e-6, "The peak learning rate. None finds one.")
    per_device_train_batch_size: int = option(8, "Completions per process and accumulation step.")
    num_train_epochs: float = option(3.0, "Passes over the prompts, if max_steps is unset.")
    warmup_steps: float = option(0, "Warm-up steps, or if below 1, their share of the run.")
    adam_beta1: float = option(0.9, "Adam's first decay rate.")
    adam_beta2: float = option(0.999, "Adam's second decay rate.")
    vllm_server_base_url: str = option(None, "Where the vLLM server listens. Unset: at its host and port.")

    # Earlier releases of TRL had these.
    vllm_max_model_len: int | None = option(None, "Another name for vllm_max_model_length.")
    vllm_guided_decoding_regex: str | None = option(None, "Refused.")
    vllm_device: str | None = option(None, "Unused.")
    vllm_dtype: str | None = option(None, "Unused.")
    vllm_enable_prefix_caching: bool | None = option(None, "Unused.")
    use_liger_loss: bool = option(False, "Unused.")
    wandb_log_unique_prompts: bool = option(False, "Unused.")

    def __post_init__(self) -> None:
        unused = [name for name in self._foreign() if name not in _HONOURED and name not in _REFUSED]
        self._refuse()
        sampling = self._adopt_generation_kwargs()
        if self.pad_to_multiple_of is None:  # What TRL makes of its default.
            unused.remove("pad_to_multiple_of")
        idle = ["coverage"] if self.beta else []
        warn_unused(self, [*unused, *idle, "use_liger_kernel", "save_safetensors", "group_by_length"], sampling)
        self.use_liger_kernel = False  # It patches the model, after our shortcuts have been checked against it.
        if self.load_best_model_at_end and self.metric_for_best_model is None:
            self.metric_for_best_model = "reward"
        if self.num_completions_to_print is None:
            self.num_completions_to_print = self.per_device_train_batch_size * self.gradient_accumulation_steps
        local = self.per_device_train_batch_size * (self.steps_per_generation or 0)
        if local and self.generation_batch_size == local * int(os.environ.get("WORLD_SIZE", 1)):
            self.generation_batch_size: Any = None  # A copy of a config has both, which TRL would refuse.
        super().__post_init__()
        if not self.ds3_gather_for_generation and getattr(self.deepspeed_plugin, "zero_stage", 0) == 3:
            raise ValueError("ds3_gather_for_generation=False is not supported: sampling gathers ZeRO-3's weights.")

    def for_engine(self, eval_rows: int | None) -> Self:
        """A copy in the engine's terms, where a step is one batch of completions with all its updates.

        Scripts set fields after making a config, so this waits until the trainer is built.
        """
        own = copy.deepcopy(self)
        if own.trust_remote_code:
            loading: Any = own.model_init_kwargs or {}
            own.model_init_kwargs = {"trust_remote_code": True, **loading}
        own.max_pass_k = own.max_pass_k or own.num_generations_eval or own.num_generations
        own.eval_samples = own.eval_samples or min(own.max_pass_k * (eval_rows or 1024), 1024)
        own.vllm_max_model_length = own.vllm_max_model_length or own.vllm_max_model_len
        own.vllm_server_base_url = own.vllm_server_base_url or f"http://{own.vllm_server_host}:{own.vllm_server_port}"
        if own.vllm_max_ratio == GDCConfig.vllm_max_ratio:
            own.vllm_max_ratio = own.vllm_importance_sampling_clip_max

        if (batches := own.steps_per_generation or 0) > own.gradient_accumulation_steps:
            own.num_mini_batches *= math.ceil(batches / own.gradient_accumulation_steps)
            own.gradient_accumulation_steps = batches
        updates = own.num_mini_batches // self.num_mini_batches * own.num_iterations
        for name in ("max_steps", "warmup_steps", "logging_steps", "save_steps", "eval_steps"):
            if (steps := getattr(own, name) or 0) >= 1:  # A smaller number is a share of the run, or unset.
                setattr(own, name, math.ceil(steps / updates))
        return own

    def more_logs(self, logs: dict[str, float], step: int, seconds: float) -> dict[str, float]:
        """GRPO's entropy and KL are per token."""
        found = {"entropy": logs["entropy"] / logs["length"], "kl": logs["kl_pi_a"] / logs["length"]}
        return found | {"clip_ratio/region_mean": logs.get("clip_ratio", 0.0)}

    def _foreign(self) -> list[str]:
        """The fields that the engine does not know, including any that a later TRL adds."""
        theirs = (entry.name for entry in fields(trl.GRPOConfig) if entry.name not in GDCConfig.__dataclass_fields__)
        return [*theirs, *_UNUSED_BY_TRL]

    def _refuse(self) -> None:
        for name, reason in _REFUSED.items():
            if getattr(self, name, None) is not None:
                raise ValueError(f"{name} cannot be used: {reason}.")
        if self.sync_ref_model and self.beta:
            raise ValueError("sync_ref_model moves the base model during the run, so there would be no fixed target.")
        if self.max_completion_length is None:
            raise ValueError("max_completion_length=None cannot be used: the length cap is part of the target.")
        if self.use_vllm and not self.vllm_importance_sampling_correction:
            raise ValueError("vllm_importance_sampling_correction cannot be turned off: samples are always weighted.")

    def _adopt_generation_kwargs(self) -> list[str]:
        """Set the fields that `generation_kwargs` overrides, and name its keys that are unused."""
        given: Any = self.generation_kwargs or {}
        given = json.loads(given) if isinstance(given, str) else given
        if others := sorted(given.keys() - _GENERATION_FIELDS.keys() - _GENERATION_UNUSED):
            raise ValueError(
                f"generation_kwargs cannot hold {', '.join(others)}: completions must come from the model's own "
                "probabilities. Use eos_token_id to end them, and a reward or constraint to rule some out."
            )
        for key in given.keys() & _GENERATION_FIELDS.keys():
            setattr(self, _GENERATION_FIELDS[key], given[key])
        return [f"generation_kwargs[{key!r}]" for key in given if key in _GENERATION_UNUSED]


@dataclass
class ModelConfig(trl.ModelConfig):
    """TRL's, with the two names that scripts for its earlier releases read."""

    torch_dtype: str | None = option(None, "Another name for dtype.")
    # No field, since `GRPOConfig` now has that flag, and a parser cannot take it twice.
    trust_remote_code = False

    def __post_init__(self) -> None:
        self.dtype: Any = self.torch_dtype or self.dtype
        self.torch_dtype = self.dtype
        super().__post_init__()
