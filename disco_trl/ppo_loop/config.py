"""The loop-style config."""

import json
import math
import sys
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import cast

from accelerate import DataLoaderConfiguration

from ..kinds import Record
from ..training.migration import check_objective, name_other_generation, warn_unused

_UNUSED = (
    *("vf_coef", "cliprange_value", "lam", "whiten_rewards"),
    *("optimize_device_cache", "optimize_cuda_cache", "compare_steps"),
)
_TRAINER_ONLY = (
    *("output_dir", "kl_coef", "num_ppo_epochs", "response_length", "total_episodes", "per_device_train_batch_size"),
    *("features", "moments", "constraints"),
)
_LOADER = ("split_batches", "dispatch_batches", "even_batches", "use_seedable_sampler")


# A dict, or on the command line its JSON.
Keywords = dict | str | None


@name_other_generation(_TRAINER_ONLY, "Trainer-style", "disco_trl.ppo")
@dataclass
class PPOConfig:
    """TRL 0.11's fields and defaults. The migration page says what each becomes."""

    exp_name: str = field(default_factory=lambda: Path(sys.argv[0]).stem)
    seed: int = 0
    log_with: str | None = None
    task_name: str | None = None
    model_name: str = "gpt2"
    query_dataset: str = "stanfordnlp/imdb"
    reward_model: str = "sentiment-analysis:lvwerra/distilbert-imdb"
    remove_unused_columns: bool = True
    tracker_kwargs: Keywords = field(default_factory=dict)
    accelerator_kwargs: Keywords = field(default_factory=dict)
    project_kwargs: Keywords = field(default_factory=dict)
    tracker_project_name: str = "trl"
    push_to_hub_if_best_kwargs: Keywords = field(default_factory=dict)
    steps: int = 20000
    learning_rate: float = 1.41e-5
    adap_kl_ctrl: bool = True
    init_kl_coef: float = 0.2
    kl_penalty: str = "kl"
    target: float = 6.0
    horizon: float = 10000.0
    gamma: float = 1.0
    lam: float = 0.95
    cliprange: float = 0.2
    cliprange_value: float = 0.2
    vf_coef: float = 0.1
    batch_size: int = 128
    forward_batch_size: int | None = None
    mini_batch_size: int | None = None
    gradient_accumulation_steps: int = 1
    world_size: int | None = None
    ppo_epochs: int = 4
    max_grad_norm: float | None = None
    optimize_cuda_cache: bool | None = None
    optimize_device_cache: bool = False
    early_stopping: bool = False
    target_kl: float = 1.0
    compare_steps: int = 1
    ratio_threshold: float = 10.0
    use_score_scaling: bool = False
    use_score_norm: bool = False
    score_clip: float | None = None
    whiten_rewards: bool = False
    gradient_checkpointing: bool = False
    is_encoder_decoder: bool | None = None
    is_peft_model: bool | None = None
    backward_batch_size: int | None = None
    global_backward_batch_size: int | None = None
    global_batch_size: int | None = None
    dataset_num_proc: int | None = None
    logging_dir: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("_kwargs") and isinstance(value, str):
                setattr(self, name, json.loads(value))
        self._move_accelerator_kwargs()
        check_objective("init_kl_coef", self.init_kl_coef, self.gamma)
        if self.kl_penalty not in ("kl", "full"):
            raise ValueError(f"kl_penalty={self.kl_penalty!r} is another objective than RLHF's. Use 'kl' or 'full'.")
        if self.push_to_hub_if_best_kwargs:
            raise ValueError("push_to_hub_if_best_kwargs is not supported. Call push_to_hub in your loop instead.")
        for name in ("batch_size", "mini_batch_size", "gradient_accumulation_steps", "ppo_epochs"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise ValueError(f"{name}={getattr(self, name)} must be at least 1.")
        fitting = max(1, min(128, self.batch_size // self.gradient_accumulation_steps))
        self.mini_batch_size = self.forward_batch_size or self.mini_batch_size or fitting
        self.backward_batch_size = self.mini_batch_size * self.gradient_accumulation_steps
        self.total_ppo_epochs = math.ceil(self.steps / self.batch_size)
        warn_unused(self, _UNUSED)

    def _move_accelerator_kwargs(self) -> None:
        """`Accelerator` once took its project's folders and its data loader's settings directly."""
        given = dict(cast(dict, self.accelerator_kwargs or {}))
        folders = {name: given.pop(name) for name in ("logging_dir", "project_dir") if name in given}
        if self.logging_dir:
            folders["logging_dir"] = self.logging_dir
        if loader := {name: given.pop(name) for name in _LOADER if name in given}:
            given["dataloader_config"] = replace(given.get("dataloader_config") or DataLoaderConfiguration(), **loader)
        if given.pop("fp16", False):
            given.setdefault("mixed_precision", "fp16")
        self.accelerator_kwargs, self.project_kwargs = given, {**folders, **cast(dict, self.project_kwargs or {})}

    def to_dict(self) -> Record:
        """What trackers record. The keyword dicts can hold credentials, so they are left out."""
        return {name: value for name, value in asdict(self).items() if not isinstance(value, dict)}
