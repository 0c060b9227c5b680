"""For scripts of TRL 0.12 to 1.12: import `PPOConfig` and `PPOTrainer` from here and change nothing else."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase
from trl import ModelConfig, ScriptArguments, get_peft_config, get_quantization_config

from .kinds import Record, Text
from .scorers import Scorer
from .scorers.base import Values
from .training.config import GDCConfig, option
from .training.migration import (
    check_objective,
    create_reference_model,
    get_kbit_device_map,
    name_other_generation,
    warn_unused,
)
from .training.older import OlderArguments
from .training.trainer import DistributionalTrainer

__all__ = [
    "DistributionalTrainer",
    "ModelConfig",
    "PPOConfig",
    "PPOTrainer",
    "PPOv2Config",
    "PPOv2Trainer",
    "ScriptArguments",
    "create_reference_model",
    "get_kbit_device_map",
    "get_peft_config",
    "get_quantization_config",
]

_UNUSED = ("vf_coef", "cliprange_value", "lam", "whiten_rewards", "kl_estimator", "save_safetensors", "group_by_length")
_LOOP_ONLY = ("model_name", "ppo_epochs", "init_kl_coef", "adap_kl_ctrl", "log_with", "steps", "target_kl", "target")
# Our field, and PPO's name for it.
_RENAMED = {
    "beta": "kl_coef",
    "max_completion_length": "response_length",
    "num_iterations": "num_ppo_epochs",
    "epsilon": "cliprange",
    "chunk_samples": "local_rollout_forward_batch_size",
}


@name_other_generation(_LOOP_ONLY, "loop-style", "disco_trl.ppo_loop")
@dataclass(repr=False)
class PPOConfig(OlderArguments):
    """A `GDCConfig` with PPO's names and defaults. Add `features` and `moments` to it freely."""

    max_steps: int = option(-1, "Rollouts to train for. Unset: from total_episodes.")
    kl_coef: float = option(0.05, "The KL coefficient, beta.")
    response_length: int = option(53, "The length cap, in tokens.")
    stop_token: str | None = option(None, "'eos' to end responses there. Unset, generation continues past EOS.")
    stop_token_id: int | None = option(None, "The token that ends responses.")
    missing_eos_penalty: float | None = option(None, "Subtracted from the score of a response with no EOS.")
    total_episodes: int | None = option(None, "The sample budget. Unset: epochs times rows.")
    num_ppo_epochs: int = option(4, "Passes over each rollout.")
    cliprange: float = option(0.2, "Clips the probability ratio when samples are reused.")
    local_rollout_forward_batch_size: int = option(64, "The most samples decoded at once.")
    num_sample_generations: int = option(10, "How many tables of samples to print during the run.")
    ds3_gather_for_generation: bool = option(True, "Must stay on under ZeRO-3.")
    gamma: float = option(1.0, "Must be 1.")

    sft_model_path: str = option("EleutherAI/pythia-160m", "Stored for scripts.")
    reward_model_path: str = option("EleutherAI/pythia-160m", "Stored for scripts.")
    dataset_num_proc: int | None = option(None, "Stored for scripts.")
    exp_name: str = option("ppo_config", "Stored for scripts.")
    num_total_batches: int | None = option(None, "Computed.")
    batch_size: int | None = option(None, "Computed.")
    local_batch_size: int | None = option(None, "Computed.")
    micro_batch_size: int | None = option(None, "Computed.")
    mini_batch_size: int | None = option(None, "Computed.")
    local_mini_batch_size: int | None = option(None, "Computed.")
    vf_coef: float = option(0.1, "Unused.")
    cliprange_value: float = option(0.2, "Unused.")
    lam: float = option(0.95, "Unused.")
    whiten_rewards: bool = option(False, "Unused.")
    kl_estimator: str = option("k1", "Unused.")
    world_size: int | None = option(None, "Computed.")

    temperature: float = option(0.7, "Tempers both the reference and the policy, so it is part of the target.")
    divergence: str | None = option("reverse_kl", "As in GDCConfig.")
    num_generations: int | None = option(1, "Completions per prompt.")
    learning_rate: float | None = option(3e-6, "The peak learning rate. None finds one.")
    per_device_train_batch_size: int = option(8, "Completions per process and accumulation step.")
    num_train_epochs: float | None = option(3.0, "Passes over the prompts, if total_episodes is unset.")
    warmup_steps: float = option(0, "Warm-up steps, or if below 1, their share of the run.")
    adam_beta1: float = option(0.9, "Adam's first decay rate.")
    adam_beta2: float = option(0.999, "Adam's second decay rate.")

    def __post_init__(self) -> None:
        for ours, theirs in _RENAMED.items():
            mine, given = getattr(self, ours), getattr(self, theirs)
            set_mine, set_theirs = mine != getattr(GDCConfig, ours), given != getattr(PPOConfig, theirs)
            if set_mine and set_theirs and mine != given:
                raise ValueError(f"{ours}={mine} and {theirs}={given} are one setting. Give only one.")
            setattr(self, ours, mine if set_mine else given)
            setattr(self, theirs, getattr(self, ours))
        check_objective("kl_coef", self.kl_coef, self.gamma)
        if self.stop_token is not None and self.stop_token_id is not None:
            raise ValueError("Give stop_token or stop_token_id, not both.")
        if self.stop_token not in (None, "eos"):
            raise ValueError(f"stop_token={self.stop_token!r} is not 'eos'. For another token, give stop_token_id.")
        warn_unused(self, _UNUSED)
        super().__post_init__()
        self.world_size = super().world_size
        self.local_batch_size = self.per_device_train_batch_size * self.gradient_accumulation_steps
        self.batch_size = self.local_batch_size * self.world_size
        self.micro_batch_size = self.per_device_train_batch_size * self.world_size
        self.mini_batch_size = self.batch_size // self.num_mini_batches
        self.local_mini_batch_size = self.local_batch_size // self.num_mini_batches
        if not self.ds3_gather_for_generation and getattr(self.deepspeed_plugin, "zero_stage", 0) == 3:
            raise ValueError("ds3_gather_for_generation=False is not supported: sampling gathers ZeRO-3's weights.")

    def resolve(self, tokenizer: PreTrainedTokenizerBase, rows: int | None) -> Record:
        if self.eos_token_id is None:
            stop = tokenizer.eos_token_id if self.stop_token == "eos" else self.stop_token_id
            self.eos_token_id = [] if stop is None else [stop]
        if self.total_episodes is None and rows is not None:
            self.total_episodes = int((self.num_train_epochs or 1) * rows)
        if self.max_steps < 0 and self.total_episodes is not None:
            self.max_steps, self.auto_length = math.ceil(self.total_episodes / (self.batch_size or 1)), False
        self.num_total_batches = self.max_steps
        if self.num_sample_generations > 0:
            self.sample_steps = max(1, self.max_steps // self.num_sample_generations)
        if self.missing_eos_penalty is None:
            return {}
        return {"missing_eos": _MissingEos(self.missing_eos_penalty, tokenizer, self.response_length)}

    def more_logs(self, logs: dict[str, float], step: int, seconds: float) -> dict[str, float]:
        penalty, episode = -self.beta * logs["kl_pi_a"], step * (self.batch_size or 0)
        return {
            "objective/kl": logs["kl_pi_a"],
            "objective/entropy": logs["entropy"],
            "objective/scores": logs.get("reward", 0.0),
            "objective/non_score_reward": penalty,
            "objective/rlhf_reward": logs.get("reward", 0.0) + penalty,
            "policy/approxkl_avg": logs.get("approx_kl", 0.0),
            "policy/clipfrac_avg": logs.get("clip_ratio", 0.0),
            "policy/entropy_avg": logs["entropy"] / logs["length"],
            "loss/policy_avg": logs.get("surrogate_loss", 0.0),
            "val/ratio": logs.get("ratio", 1.0),
            "val/num_eos_tokens": logs["eos_tokens"],
            "episode": episode,
            "eps": int(episode / max(seconds, 1e-9)),
            "lr": logs["learning_rate"],
        }


class _MissingEos(Scorer):
    def __init__(self, penalty: float, tokenizer: PreTrainedTokenizerBase, cap: int) -> None:
        self.penalty, self.eos, self.cap = penalty, tokenizer.eos_token_id, cap
        # PPO looked for EOS after padding, so where they are one token, any response that stopped early has it.
        self.padded_with_eos = tokenizer.pad_token_id == tokenizer.eos_token_id

    def __call__(
        self,
        prompts: Sequence[Text] = (),
        completions: Sequence[Text] = (),
        completion_ids: Sequence[list[int]] = (),
        **columns: Any,
    ) -> Values:
        ended = (self.eos in ids or (self.padded_with_eos and len(ids) < self.cap) for ids in completion_ids)
        return [0.0 if has_eos else -self.penalty for has_eos in ended]


PPOTrainer = PPOv2Trainer = DistributionalTrainer
PPOv2Config = PPOConfig


def __getattr__(name: str) -> object:
    if name.endswith("WithValueHead") or name in ("LengthSampler", "respond_to_batch"):
        raise ImportError(f"{name} belongs to loop-style scripts. Import everything from disco_trl.ppo_loop.")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
