"""`DistributionalTrainer`, with `GRPOTrainer`'s arguments and log names."""

import time
from collections.abc import Callable, Mapping, Sequence, Sized
from pathlib import Path

import torch
from peft import PeftConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import BitsAndBytesConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin, TrainerCallback

from ..measuring.evaluation import Evaluation
from ..training.data import Prompts
from ..training.setup import with_aliases
from ..training.trainer import DistributionalTrainer, Reward
from .config import GRPOConfig
from .logs import grpo_figures


class GRPOTrainer(DistributionalTrainer):
    """Takes the arguments of TRL's `GRPOTrainer`, in its order. They mean what they do in `DistributionalTrainer`.

    `tools`, `rollout_func` and `environment_factory` are refused, and so are images.
    """

    @with_aliases(tokenizer="processing_class")
    def __init__(
        self,
        model: str | Path | PreTrainedModel,
        reward_funcs: Reward | Sequence[Reward] | Mapping[str, Reward] | None = None,
        args: GRPOConfig | None = None,
        train_dataset: Prompts | None = None,
        eval_dataset: Prompts | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        reward_processing_classes: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, LRScheduler | None] = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        tools: list[Callable] | None = None,
        rollout_func: Callable | None = None,
        environment_factory: Callable | Mapping[str, Callable] | None = None,
    ) -> None:
        for name, given in (
            ("tools", tools),
            ("rollout_func", rollout_func),
            ("environment_factory", environment_factory),
        ):
            if given:
                raise ValueError(f"{name} is not supported: a completion is one turn, drawn from the model here.")
        if args is None:
            name = str(model) if isinstance(model, str | Path) else model.config._name_or_path
            args = GRPOConfig(f"{Path(name).name or 'model'}-GRPO")
        if not isinstance(args, GRPOConfig):
            kind = f"{type(args).__module__}.{type(args).__name__}"
            raise TypeError(f"args is a {kind}. Import GRPOConfig from disco_trl.grpo too.")
        if train_dataset is None:
            raise ValueError("Pass the prompts as train_dataset.")
        sized = isinstance(eval_dataset, Sized) and not isinstance(eval_dataset, Mapping)
        super().__init__(
            args.for_engine(len(eval_dataset) if sized else None),  # type: ignore[arg-type]
            processing_class.tokenizer if isinstance(processing_class, ProcessorMixin) else processing_class,
            model,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            optimizers=optimizers,
            callbacks=callbacks,
            peft_config=peft_config,
            reward_funcs=reward_funcs,
            reward_processing_classes=reward_processing_classes,
            quantization_config=quantization_config,
        )

    def training_step(self, model: torch.nn.Module, inputs: dict, num_items_in_batch: None = None) -> torch.Tensor:
        start = time.perf_counter()
        loss = super().training_step(model, inputs)
        if inputs and (batch := self._last_batch) is not None:
            self.state.num_input_tokens_seen += int(batch.lengths.sum()) + sum(len(own.ids) for own in batch.prompts)
            self._record(grpo_figures(self.target, batch) | {"step_time": time.perf_counter() - start})
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs["num_tokens"] = self.state.num_input_tokens_seen
        super().log(logs, start_time)

    def _metrics_of(self, evaluation: Evaluation) -> dict[str, float]:
        metrics = evaluation.metrics() | grpo_figures(self.target, evaluation.samples)
        loss = self.args.beta * metrics["kl_pi_a"] - metrics.get("reward", 0.0)
        return metrics | {"kl": metrics["kl_pi_a"] / metrics["length"], "loss": loss}
