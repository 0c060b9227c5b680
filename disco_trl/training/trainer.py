"""`DistributionalTrainer`: a `Learner` inside `transformers.Trainer`'s loop."""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import BitsAndBytesConfig, PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback, TrainerControl
from transformers.trainer_utils import TrainOutput

from .._trl import identity
from ..critics.base import Rollout
from ..ebm.proposal import AnyProposal, PendingSampler, Sampler, as_sampler
from ..ebm.records import Drawn
from ..ebm.steered import grammars
from ..learning.assembly import assemble, check_divergence
from ..learning.records import Clock, Update
from ..learning.update import Updater, minibatches
from ..lm.prompts import Prompt
from ..measuring.evaluation import Evaluation
from ..sampling.qrs import Samples
from . import checkpoints
from .assessing import Assessor
from .config import GDCConfig
from .console import shorten_console
from .data import Prompts, Schedule
from .display import show_samples
from .existing import Existing
from .preparing import PreparingTrainer
from .setup import TRAINED_COPIES, build_target, choose_divergence, learns_from_list, load_policy, with_aliases
from .vllm import EngineSampler

logger = logging.getLogger(__name__)

type Reward = Callable | str | PreTrainedModel


class DistributionalTrainer(PreparingTrainer):
    """Tunes a model toward the target that its `GDCConfig` and rewards declare.

    Args:
        args: The config.
        processing_class: The tokenizer, if it is not stored with the model.
        model: A name, a folder or a model.
        ref_model: The base model a. None means `model` as it is now.
        reward_model: A reward model that reads the policy's own token ids.
        train_dataset: Rows with `prompt` (text or chat) or `input_ids`. Scorers receive the other columns. None means
            unconditional generation.
        value_model: Unused.
        data_collator: Unused: prompts are padded here.
        eval_dataset: Prompts for `evaluate`. None means a sample of the training prompts.
        optimizers: An optimizer and a scheduler, as in `Trainer`.
        callbacks: As in `Trainer`.
        peft_config: The adapter to add and tune. None means tuning the model's trainable weights.
        reward_funcs: Scorers, reward models or their names, as in TRL.
        reward_processing_classes: The reward models' tokenizers.
        quantization_config: A `BitsAndBytesConfig` for loading `model` by name.
        proposal: A `Proposal` or model that draws the samples until the policy is nearer to the target than it is.
            A `Twist` or `Prompted`, like a grammar's masks, draws for the fit and the warm start.
        samples: Completions to learn from before any are drawn: rows with `prompt` and `completion` that the base
            model wrote, or what a sampler of this target returned.
    """

    _name = "Distributional"
    _tag_names = ["disco_trl", "trl"]
    loss_is_scaled_for_ga = True

    @with_aliases(config="args", tokenizer="processing_class", policy="model", ref_policy="ref_model")
    def __init__(
        self,
        args: GDCConfig | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        model: str | Path | PreTrainedModel | None = None,
        ref_model: str | Path | PreTrainedModel | None = None,
        reward_model: PreTrainedModel | None = None,
        train_dataset: Prompts | None = None,
        value_model: nn.Module | None = None,
        data_collator: Callable | None = None,
        eval_dataset: Prompts | None = None,
        optimizers: tuple[Optimizer | None, LRScheduler | None] = (None, None),
        callbacks: list[TrainerCallback] | None = None,
        peft_config: PeftConfig | None = None,
        *,
        reward_funcs: Reward | Sequence[Reward] | Mapping[str, Reward] | None = None,
        reward_processing_classes: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None = None,
        quantization_config: BitsAndBytesConfig | None = None,
        proposal: AnyProposal = None,
        samples: Samples | Iterable[Mapping[str, Any]] | None = None,
    ) -> None:
        args = GDCConfig() if args is None else args
        if not isinstance(args, GDCConfig):
            loop = " Loop-style scripts import from disco_trl.ppo_loop." if hasattr(args, "ppo_epochs") else ""
            raise TypeError(f"The first argument is a GDCConfig, not {type(args).__name__}.{loop}")
        goals = args.moments or args.moment_columns
        if not (goals or args.constraints or reward_funcs is not None or reward_model is not None):
            raise ValueError("Nothing is declared, so the target is the model. Give moments, constraints or a reward.")
        if args.use_vllm and (proposal is not None or args.proposal != "policy"):
            raise ValueError("use_vllm makes vLLM the proposal, so it cannot be combined with another.")
        model, tokenizer = load_policy(args, model, processing_class, peft_config, quantization_config)
        self.remember_settings(model)
        args._n_gpu = min(args.n_gpu, 1)  # DataParallel would split our packed rows. Several GPUs need a launcher.
        super().__init__(
            model=model,
            args=args,
            data_collator=identity,
            eval_dataset=[] if eval_dataset is None else eval_dataset,
            processing_class=tokenizer,
            callbacks=[_Hooks(self), *(callbacks or [])],
            optimizers=optimizers,
        )
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        rewards = reward_funcs, reward_processing_classes, reward_model
        self.policy, self.target = build_target(self, ref_model, *rewards)
        self.schedule = Schedule(args, train_dataset, self.policy.encode)
        self.prompts, self.divergence = self.schedule.prompts, choose_divergence(args, self.target)

        self._existing = None if samples is None else Existing(self.target, samples)
        given = None if proposal is None else as_sampler(proposal, self.target.reference)
        self._fit_sampler = given or Sampler(self.target.reference)
        # A steered proposal serves the fit and the warm start, after which the policy draws for itself.
        self._steered = isinstance(given, PendingSampler) or bool(grammars(self.target))
        given = None if isinstance(given, PendingSampler) else given
        self._vllm = EngineSampler.start(self.policy, args, self.accelerator) if args.use_vllm else None
        self._engine_has_base = args.use_vllm and ref_model is None and not args.ref_adapter_name
        self._listed = learns_from_list(args, self.target, proposal is not None)
        self.divergence = "kl" if self._listed else self.divergence
        check_divergence(self.divergence, self.target)
        self.learner = assemble(
            self.policy,
            self.target,
            self.divergence,
            seed=args.seed,
            coverage=args.coverage,
            token_credit=args.token_credit,
            token_calls=self._token_calls(),
            match_moments=args.match_moments,
            constraint_rate=args.constraint_rate,
            stop_tolerance=args.stop_tolerance,
            max_recoveries=args.max_recoveries,
            learning_rate=args.learning_rate or 0.0,
            search_rate=args.auto_learning_rate and optimizers[0] is None,
            step_kl=args.step_kl,
            proposal=self._vllm or given,
            lagged=args.proposal == "lagged",
            restorable=not self.is_deepspeed_enabled,
            listed=self._listed,
        )
        self.updater = Updater(self.policy, self.accelerator, args.per_device_train_batch_size, args.epsilon, model)
        shorten_console(self, self.target)

        self.fit_samples_drawn = self._scored = 0
        self._figures: dict[str, list[float]] = defaultdict(list)
        self._open_step = ExitStack()
        self._pool: Drawn | None = None
        self._last_batch: Rollout | None = None
        self.assessor = Assessor(self.target, self._policy_sampler, args, train_dataset, self._fit)
        self.target.scorer_extras = {
            "trainer_state": self.state,
            "log_metric": lambda name, value: self._record({name: float(value)}),
            "log_extra": lambda column, values: None,
        }

    @property
    def scorer_calls(self) -> int:
        """The completions that each scorer has been given for fitting and training, since this trainer was made."""
        return self.fit_samples_drawn + self.learner.critic.calls + self._scored

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: object) -> TrainOutput:
        """Train, or resume from a checkpoint: a folder, or True for the last complete one in `output_dir`."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.latest(self.args.output_dir)
        self._check_room()
        self._resumed = bool(resume_from_checkpoint)
        self.learner.restart(self.args.learning_rate or 0.0)
        if resume_from_checkpoint:
            checkpoints.load(Path(resume_from_checkpoint), self.learner, self.target, self.args.process_index)
        return super().train(str(resume_from_checkpoint) if resume_from_checkpoint else None, **kwargs)

    def rehearse(self) -> None:
        """Draw and score one step's samples, and learn nothing from them. For timing."""
        self.learner.draw(self.schedule.at(0), "timing")

    def memory_plan(self) -> dict[str, float | bool]:
        """The free memory, and how much is decoded, scored and differentiated at once, for the first step's prompts."""
        prompts = [prompt.ids for prompt in self.schedule.at(0)]
        return self.policy.describe_plan(max(map(len, prompts)), round(len(prompts) / len(set(prompts))))

    def get_train_dataloader(self) -> DataLoader:
        """Only a clock for `Trainer`'s loop. `get_batch_samples` takes prompts by step, which makes resuming exact."""
        ticks = range(self.schedule.steps_per_epoch * self.args.gradient_accumulation_steps)
        return DataLoader(ticks, collate_fn=identity)  # type: ignore[arg-type]

    def get_batch_samples(
        self, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, list[Prompt]]], None]:
        """The updater accumulates over its own chunks, so the last micro-batch carries the whole step's prompts."""
        prompts = self.schedule.at(self.state.global_step)
        self._fit_new(prompts)
        return [*[{}] * (num_batches - 1), {"prompts": prompts}], None

    def training_step(
        self, model: nn.Module, inputs: dict[str, list[Prompt]], num_items_in_batch: None = None
    ) -> torch.Tensor:
        """Open the learner's step. `Trainer` takes its last optimizer step, and `_Hooks` then closes it."""
        args, clock = self.args, Clock(self.state.global_step, self.state.max_steps)
        if not inputs:
            return torch.zeros((), device=args.device)
        samples = self.learner.draw(inputs["prompts"], args.seed, clock.step)
        if self._vllm:
            samples, ratios = self._vllm.bounded(samples)
            self._record(ratios)
        self._last_batch, self._scored = samples.batch, self._scored + len(samples.batch)
        update = self._open_step.enter_context(self.learner.step(samples, clock, self.optimizer, self._record))
        if update is not None:
            self._optimise(update, clock)
        else:
            self.updater.skip()
        return torch.tensor(self._figures["loss"][-1], device=args.device)

    def _optimise(self, update: Update, clock: Clock) -> None:
        """Take all but the last of the batch's optimizer steps, and leave that one's gradient for `Trainer`."""
        args = self.args
        for index, part in enumerate(
            minibatches(update, args.num_iterations, args.num_mini_batches, args.seed, clock.step)
        ):
            if index:
                self.updater.step(self.optimizer, args.max_grad_norm)
            progress = self.updater.backward(part, fresh=not index, centring=self.learner.centring)
            self._record({"surrogate_loss": progress.loss})
            if args.num_iterations * args.num_mini_batches > 1:
                self._record({"clip_ratio": progress.clipped, "approx_kl": progress.approx_kl, "ratio": progress.ratio})

    def _inner_training_loop(self, *args: object, **kwargs: object) -> TrainOutput:
        with self._open_step:  # After an error, the open step gives back the schedule's rates and learns nothing.
            return super()._inner_training_loop(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._figures["loss"] and self._last_batch is not None:
            for name, values in sorted(self._figures.items()):
                # As in `Trainer`, the rate is the last step's. So are counts over the run.
                logs[name] = values[-1] if name.startswith(("learning_rate", "prompts_")) else statistics.fmean(values)
            logs.update(self.args.more_logs(logs, self.state.global_step, time.time() - (start_time or 0)))
            self._figures.clear()
            if self.args.log_completions:
                show_samples(self.args, self.target, self._last_batch, self.state.global_step)
        super().log(logs, start_time)

    def evaluate(
        self, eval_dataset: Prompts | None = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Moments, divergences and ESS on fresh samples. Each estimate has its standard error under `<name>_se`."""
        args, target, step = self.args, self.target, self.state.global_step
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, Mapping):
            parts = [self.evaluate(part, ignore_keys, f"{metric_key_prefix}_{name}") for name, part in dataset.items()]
            return {name: value for part in parts for name, value in part.items()}
        self.evaluation, self.evaluated_at = self.assessor.evaluate(dataset, step), step
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in self._metrics_of(self.evaluation).items()}
        show_samples(args, target, self.evaluation.samples, step)
        self.log(dict(metrics))
        self.control: TrainerControl = self.callback_handler.on_evaluate(args, self.state, self.control, metrics)
        return metrics

    def sample(
        self,
        n: int,
        prompts: Prompts | None = None,
        acceptance_rate: float | None = None,
        max_tvd: float | None = None,
        method: str = "auto",
        **options: Any,
    ) -> Samples:
        """`n` completions per prompt from the target. The policy proposes them, unless the base model costs less.

        `method` is `"qrs"`, `"smc"` or `"auto"` for the cheaper, which `diagnostics["method"]` then names.
        Without `prompts`, the evaluation prompts are used, or else the training prompts.
        """
        if prompts is None:
            prompts = self.train_dataset if self.eval_dataset is None else self.eval_dataset
            if prompts is self.train_dataset and self.prompts.size is None:
                raise ValueError(
                    "The training prompts are a stream, which may never end. Pass the prompts to complete."
                )
        if method == "auto" and (acceptance_rate or options.get("calibration_samples")):
            method = "qrs"
        return self.assessor.sampler(n, prompts, method).sample(n, prompts, acceptance_rate, max_tvd, **options)

    def generate_completions(self, sampling: bool = False) -> None:
        """Print the policy's completions of a few evaluation prompts, with their scores."""
        dataset = self.train_dataset if self.eval_dataset is None else self.eval_dataset
        count, step = max(1, self.args.num_completions_to_print), self.state.global_step
        show_samples(self.args, self.target, self.assessor.examples(dataset, count, step), step)

    def _metrics_of(self, evaluation: Evaluation) -> dict[str, float]:
        return evaluation.metrics()

    def _plan_memory(self) -> None:
        """Again, now that the fit's wide cache is done with, and scorers and an engine have taken their share."""
        with self.policy.world.whole():
            self.policy.plan(1 if self.optimizer.state else TRAINED_COPIES)

    def _end_step(self) -> None:
        self.control.should_training_stop |= self.learner.should_stop
        if self.args.sample_steps and self.state.global_step % self.args.sample_steps == 0:
            self.generate_completions()

    def _record(self, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._figures[name].append(value)


class _Hooks(TrainerCallback):
    def __init__(self, trainer: DistributionalTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.trainer._begin()
        self.trainer._plan_memory()

    def on_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self.trainer._open_step.close()

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        if self.trainer.is_world_process_zero() and (unsolved := self.trainer.learner.solved.summary()):
            logger.warning(unsolved)

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.trainer._end_step()
