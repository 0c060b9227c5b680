"""`DistributionalTrainer`: the engine inside `transformers.Trainer`'s loop."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from .._trl import identity
from ..ebm.fit import FitReport
from ..ebm.fitting import FIT_SAMPLES, Fitter
from ..ebm.proposal import Sampler, as_sampler
from ..ebm.records import Drawn
from ..learning.statistics import reward_spread
from ..sampling.qrs import Samples
from . import checkpoints
from .assessing import Assessor
from .config import GDCConfig
from .data import Schedule
from .display import show_samples
from .engine import Engine
from .objective import Objective
from .persistence import PersistentTrainer
from .rollout import Rollout
from .setup import build_target, choose_divergence, load_policy, with_aliases
from .supervisor import Supervisor
from .update import Progress, Updater, minibatches
from .vllm import EngineSampler
from .warm_start import Drift, starts_slowly, warm_start


class DistributionalTrainer(PersistentTrainer):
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
    """

    _name = "Distributional"
    _tag_names = ["disco_trl", "trl"]
    loss_is_scaled_for_ga = True

    @with_aliases(config="args", tokenizer="processing_class", policy="model", ref_policy="ref_model")
    def __init__(
        self,
        args: GDCConfig | None = None,
        processing_class: Any = None,
        model: Any = None,
        ref_model: Any = None,
        reward_model: Any = None,
        train_dataset: Any = None,
        value_model: Any = None,
        data_collator: Any = None,
        eval_dataset: Any = None,
        optimizers: tuple[Any, Any] = (None, None),
        callbacks: list | None = None,
        peft_config: Any = None,
        *,
        reward_funcs: Any = None,
        reward_processing_classes: Any = None,
        quantization_config: Any = None,
        proposal: Any = None,
    ) -> None:
        args = GDCConfig() if args is None else args
        if not isinstance(args, GDCConfig):
            loop = " Loop-style scripts import from disco_trl.ppo_loop." if hasattr(args, "ppo_epochs") else ""
            raise TypeError(f"The first argument is a GDCConfig, not {type(args).__name__}.{loop}")
        if not (args.moments or args.constraints or reward_funcs is not None or reward_model is not None):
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

        given = None if proposal is None else as_sampler(proposal, self.target.reference)
        self._fit_sampler = given or Sampler(self.target.reference)
        if args.use_vllm:
            given = EngineSampler.start(self.policy, args, self.accelerator)
        objective = Objective(
            self.target, self.divergence, args.token_credit, args.match_moments, args.constraint_rate, args.seed
        )
        self.engine = Engine(self.policy, self.target, objective, given, lagged=args.proposal == "lagged")
        find_rate = args.auto_learning_rate and optimizers[0] is None
        self.supervisor = Supervisor(self.engine, args, find_rate, can_restore=not self.is_deepspeed_enabled)
        self.learner = self.supervisor
        self.updater = Updater(
            self.policy, self.accelerator, self.policy.world, args.per_device_train_batch_size, args.epsilon
        )

        self.fit_samples_drawn = 0
        self._figures: dict[str, list[float]] = defaultdict(list)
        self._pool: Drawn | None = None
        self._last_batch: Rollout | None = None
        self.assessor = Assessor(self.target, self.policy, args, train_dataset, self._fit)
        self.target.scorer_extras = {
            "trainer_state": self.state,
            "log_metric": lambda name, value: self._record({name: float(value)}),
            "log_extra": lambda column, values: None,
        }

    def fit(self) -> FitReport:
        """Fit λ now, which `train`, `evaluate` and `sample` otherwise do when they first need it."""
        self._fit(self.train_dataset)
        return self.target.report

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> Any:
        """Train, or resume from a checkpoint: a folder, or True for the last complete one in `output_dir`."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.latest(self.args.output_dir)
        self._check_room()
        self._resumed = bool(resume_from_checkpoint)
        if resume_from_checkpoint:
            checkpoints.load(Path(resume_from_checkpoint), self.supervisor, self.target, self.args.process_index)
        return super().train(str(resume_from_checkpoint) if resume_from_checkpoint else None, **kwargs)

    def rehearse(self) -> None:
        """Draw and score one step's samples, and learn nothing from them. For timing."""
        self.policy.world.run_models(lambda: len(self.engine.roll_out(self.schedule.at(0), "timing")))

    def get_train_dataloader(self) -> DataLoader:
        """Only a clock for `Trainer`'s loop. `get_batch_samples` takes prompts by step, which makes resuming exact."""
        ticks: Any = range(self.schedule.steps_per_epoch * self.args.gradient_accumulation_steps)
        return DataLoader(ticks, collate_fn=identity)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list[dict], None]:
        """Sample, score and weigh one optimizer step's completions."""
        step, steps, engine = self.state.global_step, self.state.max_steps, self.engine
        prompts = self.schedule.at(step)
        if self.target.steered and {*map(self.target.group_of, prompts)} - self.target.report.groups.keys():
            self._fit(list(dict.fromkeys(prompts)))  # A stream has reached a new group.
        engine.sampler.refresh()
        batch, mine, figures = engine.weigh(lambda: engine.roll_out(prompts, self.args.seed, step), step, steps)
        self._record(figures)
        self._last_batch = batch
        admitted = self.supervisor.admit(batch, step, steps, self.optimizer, self.lr_scheduler)
        # The updater accumulates over its own chunks, so one micro-batch carries the whole step.
        return [*[{}] * (num_batches - 1), {"rollout": mine} if admitted else {}], None

    def training_step(self, model: Any, inputs: dict, num_items_in_batch: Any = None) -> torch.Tensor:
        """Take all but the last of this batch's optimizer steps, and leave that one's gradient for `Trainer`."""
        args = self.args
        progress: list[Progress] = []
        if inputs:
            seed = args.seed, self.state.global_step
            for part in minibatches(inputs["rollout"], args.num_iterations, args.num_mini_batches, *seed):
                if progress:
                    self.updater.step(self.optimizer, args.max_grad_norm)
                progress.append(self.updater.backward(part, fresh=not progress))
        for entry in progress if len(progress) > 1 else []:
            self._record({"clip_ratio": entry.clipped, "approx_kl": entry.approx_kl, "ratio": entry.ratio})
        return torch.tensor(statistics.fmean([entry.loss for entry in progress] or [0.0]), device=args.device)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._last_batch is not None:
            logs.update({name: statistics.fmean(values) for name, values in sorted(self._figures.items())})
            logs.update(self.args.more_logs(logs, self.state.global_step, time.time() - (start_time or 0)))
            self._figures.clear()
            if self.args.log_completions:
                show_samples(self.args, self.target, self._last_batch, self.state.global_step)
        super().log(logs, start_time)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> dict:
        """Moments, divergences and ESS on fresh samples. Each estimate has its standard error under `<name>_se`."""
        args, target, step = self.args, self.target, self.state.global_step
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, Mapping):
            parts = [self.evaluate(part, ignore_keys, f"{metric_key_prefix}_{name}") for name, part in dataset.items()]
            return {name: value for part in parts for name, value in part.items()}
        self.evaluation, self.evaluated_at = self.assessor.evaluate(dataset, step), step
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in self.evaluation.metrics().items()}
        show_samples(args, target, self.evaluation.samples, step)
        self.log(dict(metrics))
        self.control: Any = self.callback_handler.on_evaluate(args, self.state, self.control, metrics)
        return metrics

    def sample(
        self,
        n: int,
        prompts: Any = None,
        acceptance_rate: float | None = None,
        max_tvd: float | None = None,
        **options: Any,
    ) -> Samples:
        """`n` completions per prompt from the target, by `QRS` with the policy as proposal.

        Without `prompts`, the evaluation prompts are used, or else the training prompts.
        """
        if prompts is None:
            prompts = self.train_dataset if self.eval_dataset is None else self.eval_dataset
            if prompts is self.train_dataset and self.prompts.size is None:
                raise ValueError(
                    "The training prompts are a stream, which may never end. Pass the prompts to complete."
                )
        return self.assessor.sampler(prompts).sample(n, prompts, acceptance_rate, max_tvd, **options)

    def generate_completions(self, sampling: bool = False) -> None:
        """Print the policy's completions of a few evaluation prompts, with their scores."""
        dataset = self.train_dataset if self.eval_dataset is None else self.eval_dataset
        count, step = max(1, self.args.num_completions_to_print), self.state.global_step
        show_samples(self.args, self.target, self.assessor.examples(dataset, count, step), step)

    def _fit(self, prompts: Any, adapt: Any = None) -> None:
        """Fit the groups that have no λ yet. A rough λ is enough for those that training will refit."""
        args, target = self.args, self.target
        if not target.report.groups or args.moments_by is not None:
            fitter = Fitter(target, args.fit_samples or FIT_SAMPLES, args.max_fit_samples, args.seed)
            pool = fitter.fit(prompts, self._fit_sampler, adapt)
            self._pool, self.fit_samples_drawn = self._pool or pool, self.fit_samples_drawn + fitter.drawn
            self.engine.objective.check()

    def _begin(self) -> None:
        """Fit and warm-start. This runs once Accelerate has prepared the model and the optimizer."""
        args, target, objective = self.args, self.target, self.engine.objective
        self.restore_settings()
        self.updater.model, self.supervisor.should_stop = self.model_wrapped, False
        target.scorer_extras["trainer_state"] = self.state
        if self._resumed:
            return
        self.supervisor.stopping.reset()
        self.supervisor.carry_rate(self.optimizer, self.lr_scheduler)
        if objective.reverse and not target.declaration.moments:
            return

        drifts: list[Drift] = []

        def adapt(pool: Drawn) -> Sampler:
            drifts[:] = drifts or [Drift(self.policy, pool)]
            learning = self.updater, self.optimizer, Rollout(**pool.columns()), objective.credit
            warm_start(target, *learning, args.max_grad_norm, drifts[0], self.supervisor.weights)
            return Sampler(self.policy)

        self._fit(self.train_dataset, adapt if args.warm_start else None)
        self.supervisor.calibrate()
        pool, self._pool = self._pool, None
        if pool is not None:
            objective.correction.reward_spread = reward_spread(pool, target)
        if pool is not None and not objective.reverse:
            objective.credit.study(Rollout(**pool.columns()))
            if args.warm_start and starts_slowly(target, self.schedule.samples):
                adapt(pool)

    def _end_step(self) -> None:
        self._record(self.supervisor.after_update(self.optimizer, self.lr_scheduler))
        self.control.should_training_stop |= self.supervisor.should_stop
        if self.args.sample_steps and self.state.global_step % self.args.sample_steps == 0:
            self.generate_completions()

    def _record(self, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._figures[name].append(value)


class _Hooks(TrainerCallback):
    def __init__(self, trainer: DistributionalTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer._begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer._end_step()
