"""The trainer's settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainerCallback

from .._trl import BaseConfig, get_callable_name
from ..maths.divergences import pseudo_reward
from ..scorers.base import to_dict
from .migration import ExplainsRemoved

DEFAULT_STEPS = 256
# The search for a rate starts at one small enough to harm no model.
# `TrainingArguments` needs numbers for unset fields. These are known by identity, which `replace` keeps.
_STARTING_RATE, _ONE_EPOCH = float("1e-5"), float("1")


def option(default: Any, help: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


@dataclass(repr=False)
class GDCConfig(ExplainsRemoved, BaseConfig):
    """Declares the target, and sets how to train toward it. Other fields are those of `TrainingArguments`.

    As in TRL's online trainers, `per_device_train_batch_size` counts completions, `num_generations` of them share a
    prompt, and `max_steps` counts optimizer steps.
    """

    _VALID_DICT_FIELDS = [
        *BaseConfig._VALID_DICT_FIELDS,
        *("features", "moments", "moment_columns", "model_init_kwargs", "chat_template_kwargs"),
    ]

    features: dict | str | None = option(None, "Scorers by name. A feature without a moment is only logged.")
    moments: dict | str | None = option(
        None,
        "Each feature's goal: a mean, or (low, high) with None for an open side. For a feature that returns labels, "
        "such a share for each label, or 'uniform'. Or a corpus to match.",
    )
    moment_columns: dict | str | None = option(
        None, "Per feature, the column that holds each row's own goal, or a list of one column for each label."
    )
    constraints: list[str] | None = option(None, "Binary features, by name or as scorers, that must always be 1.")
    moments_by: str | None = option(None, "'prompt' or a column: moments hold in each group, not just on average.")
    beta: float = option(
        0.05, "The KL coefficient of the reward. Lower moves the model further; 0 keeps only the best completions."
    )
    coverage: float = option(
        0.25, "With beta=0: how hard to keep the variety of the best completions. Lower it for pass@1; 0 is as GRPO."
    )
    skip_none_rewards: bool = option(False, "Let a reward be None, which leaves it out of that completion's sum.")
    reward_weights: list[float] | None = option(None, "The weights of reward_funcs in their sum.")
    temperature: float = option(1.0, "Tempers both the base model and the policy, so it is part of the target.")
    max_completion_length: int = option(32, "The length cap, in tokens.")
    max_prompt_length: int | None = option(None, "Longer prompts keep their last tokens. Unset, they are an error.")
    eos_token_id: list[int] | None = option(None, "Tokens that end a completion. Unset: the model's. Empty: none.")
    chat_template_kwargs: dict | str | None = option(None, "Passed to the chat template.")

    divergence: str | None = option(
        None,
        "'js', 'kl', 'reverse_kl', 'tv', 'chi2', a number in (0, 1), or a function from log w to h(w). "
        "Unset: 'js', or 'reverse_kl' with rewards and no constraint.",
    )
    match_moments: bool = option(True, "Push on until the tuned model itself meets the goals for its means.")
    constraint_rate: float | None = option(
        None, "Sharpen the policy until this share of samples meets the constraints."
    )
    token_credit: bool = option(
        True, "Give each token its own advantage from a small critic, and under 'js', guide it."
    )
    token_calls: int | None = option(
        None,
        "The most single tokens that each scorer is asked about. Unset: 1,024, or a quarter of a short run's samples.",
    )
    warm_start: bool = option(True, "If the target is rare, first learn from the samples that the fit drew.")
    num_generations: int | None = option(None, "Completions per prompt. Unset: up to 8, or more with few prompts.")
    shuffle_dataset: bool = option(True, "Take the prompts in a new random order in each epoch.")
    proposal: str = option("policy", "What draws training samples: 'policy', or GDC's 'lagged' copy of it.")
    num_iterations: int = option(1, "Passes over each batch of samples.")
    num_mini_batches: int = option(1, "Updates in each pass.")
    epsilon: float = option(0.2, "Clips the probability ratio when samples are reused.")
    step_kl: float | None = option(
        None,
        "Without a learning_rate: how far an update at the peak rate moves the policy, in nats. "
        "Unset: a fortieth of the way to the target, from 0.02 to 0.15, and up to 3.7 times that with the guide. "
        "For the listed answers of a Choice, twice the distance that is left.",
    )
    max_recoveries: int | None = option(2, "Rollbacks of a diverging run before it stops. None turns the watch off.")
    stop_tolerance: float | None = option(None, "Stop once each group has moments this close and the loss is level.")

    fit_samples: int | None = option(
        None, "Samples that the fit starts with. It draws more while it needs them. Unset: 1,024."
    )
    max_fit_samples: int | None = option(
        None, "The most draws for a fit. Unset: 131,072 to reach the goals, and 4,194,304 to make them precise."
    )
    eval_samples: int = option(1024, "Samples from the policy in each evaluation; as many come from the base model.")
    max_pass_k: int = option(32, "With a verifier: the samples of each prompt behind pass@k, and so the largest k.")
    log_completions: bool = option(False, "Print a few samples at each log, as evaluation always does.")
    num_completions_to_print: int = option(4, "How many samples to print.")
    model_init_kwargs: dict | str | None = option(None, "For from_pretrained, when the model is a name.")
    chunk_tokens: int | None = option(None, "The most tokens in one forward pass. Unset: planned from free memory.")

    chunk_samples: int | None = option(None, "The most samples decoded at once. Unset: planned likewise.")
    sample_steps: int | None = option(None, "Print completions of a few evaluation prompts every so many steps.")
    model_adapter_name: str | None = option(None, "Which of the model's adapters to train. Unset: the active ones.")
    ref_adapter_name: str | None = option(None, "Which adapter is the base model. Unset: the policy as it starts.")

    use_vllm: bool = option(False, "Draw samples with vLLM, for the fit, training and evaluation.")
    vllm_mode: str = option("colocate", "'colocate' or 'server', as in TRL.")
    vllm_server_base_url: str = option("http://localhost:8000", "Where the vLLM server listens.")
    vllm_server_timeout: float = option(240.0, "Seconds to wait for that server.")
    vllm_gpu_memory_utilization: float = option(0.3, "The share of GPU memory for a colocated engine.")
    vllm_tensor_parallel_size: int = option(1, "GPUs per colocated engine.")
    vllm_max_model_length: int | None = option(None, "A colocated engine's context length.")
    vllm_max_ratio: float | None = option(3.0, "Truncates a sample's weight pi/q under vLLM. None leaves it exact.")

    learning_rate: float | None = option(None, "The peak learning rate. Unset: found from step_kl during the run.")
    per_device_train_batch_size: int = option(64, "Completions per process and accumulation step.")
    num_train_epochs: float | None = option(None, "Passes over the prompts. Unset: one, but at least 256 steps.")
    warmup_steps: float = option(0.125, "Warm-up steps, or if below 1, their share of the run.")
    adam_beta1: float = option(0.5, "Adam's first decay rate.")
    adam_beta2: float = option(0.99, "Adam's second decay rate.")
    logging_nan_inf_filter: bool = option(False, "Hide non-finite losses from the logs.")
    ddp_find_unused_parameters: bool | None = option(False, "Passed to DistributedDataParallel.")

    def __post_init__(self) -> None:
        if callable(self.constraints):  # One scorer, as `Target` takes it.
            self.constraints = [self.constraints]
        self._check()
        self.auto_precision = self.bf16 is None and not self.fp16
        self.learning_rate = _STARTING_RATE if self.learning_rate is None else self.learning_rate
        self.num_train_epochs = _ONE_EPOCH if self.num_train_epochs is None else self.num_train_epochs
        self.auto_learning_rate = self.learning_rate is _STARTING_RATE
        self.auto_length = self.num_train_epochs is _ONE_EPOCH and self.max_steps < 0
        # Unless asked for, half precision waits for a measurement of its error, and chunking bounds memory.
        self.bf16: Any = bool(self.bf16)
        if self.gradient_checkpointing is None and not self.activation_checkpointing:
            self.activation_checkpointing: Any = False
        # `TrainingArguments` would rank checkpoints by a loss that we do not have, and any other metric upward.
        if self.load_best_model_at_end and self.metric_for_best_model is None:
            self.metric_for_best_model: Any = "kl_p_pi"
        if self.greater_is_better is None and (self.metric_for_best_model or "").endswith(_DISTANCES):
            self.greater_is_better: Any = False
        super().__post_init__()

    def resolve(self, tokenizer: Any, rows: int | None) -> dict[str, Any]:
        """For subclasses: settle fields that depend on the tokenizer or the dataset, and return any rewards to add."""
        return {}

    def configure(self, callbacks: list[TrainerCallback]) -> None:
        """For subclasses: pass settings to the trainer's callbacks."""

    def more_logs(self, logs: dict[str, float], step: int, seconds: float) -> dict[str, float]:
        """For subclasses: figures to add to a training log."""
        return {}

    def _check(self) -> None:
        for name in _POSITIVE + _COUNTS:
            value, whole = getattr(self, name), name in _COUNTS
            if value is not None and not (isinstance(value, int if whole else int | float) and 0 < value < math.inf):
                raise ValueError(f"{name}={value!r} must be a positive {'whole ' * whole}number.")
        for name in ("beta", "coverage"):
            if not (isinstance(value := getattr(self, name), int | float) and 0 <= value < math.inf):
                raise ValueError(f"{name}={value!r} must be a positive number, or 0.")
        if self.token_calls is not None and not (isinstance(self.token_calls, int) and self.token_calls >= 0):
            raise ValueError(f"token_calls={self.token_calls!r} must be a whole number. 0 means no extra scorer calls.")
        if self.divergence is not None:
            pseudo_reward(self.divergence)
        if self.constraint_rate is not None and self.constraint_rate >= 1:
            raise ValueError("constraint_rate must be below 1, which no softmax reaches. For 100%, use trainer.sample.")
        if self.proposal not in ("policy", "lagged"):
            raise ValueError(f"proposal={self.proposal!r} is not 'policy' or 'lagged'. Pass others to the trainer.")
        if self.vllm_max_ratio is not None and not self.vllm_max_ratio >= 1:
            raise ValueError(f"vllm_max_ratio={self.vllm_max_ratio} must be at least 1, the ratio of an exact engine.")
        if self.auto_find_batch_size:
            raise ValueError(
                "auto_find_batch_size is no use: memory follows chunk_tokens and chunk_samples. Lower those."
            )
        if self.neftune_noise_alpha:
            raise ValueError("neftune_noise_alpha makes log-probabilities random, so the weights would be wrong.")

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), **self._public()}

    def _public(self) -> dict[str, Any]:
        public = {name: _plain(getattr(self, name)) for name in _DECLARED}
        return public if isinstance(self.moments, Mapping | None) else {**public, "moments": "from a corpus"}

    def __getstate__(self) -> dict[str, Any]:
        """`Trainer` pickles its config beside the model and uploads it, so this holds no token, code or corpus."""
        return {**vars(self), **self._public(), "hub_token": None}

    def __copy__(self) -> GDCConfig:
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        return other

    def __deepcopy__(self, memo: dict) -> GDCConfig:
        """Copies keep what pickles drop. Scorers may hold models, so they are shared."""
        other = self.__copy__()
        other.__dict__.update({name: value.copy() for name, value in vars(self).items() if type(value) in (dict, list)})
        return other

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"

    __str__ = __repr__


_DECLARED = ("features", "moments", "constraints", "divergence", "model_init_kwargs")
_DISTANCES = ("kl_p_pi", "kl_pi_a", "tvd")
_POSITIVE = ("temperature", "constraint_rate", "epsilon", "step_kl", "stop_tolerance")
_COUNTS = (
    *("max_completion_length", "max_prompt_length", "num_generations", "num_iterations", "num_mini_batches"),
    "max_pass_k",
    *("fit_samples", "max_fit_samples", "eval_samples", "chunk_tokens", "chunk_samples", "per_device_train_batch_size"),
)


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if key != "token"}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if callable(value):
        return to_dict(value) or get_callable_name(value)
    return value.item() if hasattr(value, "item") else str(value)
