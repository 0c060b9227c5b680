"""`DistributionalTrainer`: the engine inside `transformers.Trainer`'s loop."""

import copy
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from .._trl import BaseTrainer, identity, print_prompt_completions_sample
from ..lm.prompts import Prompt
from ..target.evaluation import Evaluation, draw_many, evaluate
from ..target.fitting import Fitter
from ..target.proposal import Sampler, as_sampler
from ..target.report import FitReport
from ..target.rollout import Rollout
from ..target.selection import select_prompts
from ..target.target import Target
from ..target.world import World
from . import checkpoints
from .config import DEFAULT_STEPS, GDCConfig
from .data import PromptStream
from .engine import Engine
from .objective import Objective
from .setup import load_policy, policy_and_reference, precision_of
from .sharding import is_sharded, whole
from .supervisor import Supervisor
from .update import Progress, Updater, minibatches
from .warm_start import warm_start


class DistributionalTrainer(BaseTrainer):
    """Tunes a model toward the target that its `GDCConfig` and rewards declare.

    Args:
        args: The config.
        processing_class: The tokenizer, if it is not stored with the model.
        model: A name, a folder or a model.
        ref_model: The base model a. None means `model` as it is now.
        reward_model: PPO's reward model, which reads the policy's token ids.
        train_dataset: Rows with `prompt` (text or chat) or `input_ids`. Scorers receive the other columns. None means
            unconditional generation.
        value_model: Unused; accepted for PPO's scripts.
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
            raise TypeError(f"The first argument is a GDCConfig, not {type(args).__name__}. Pass the model as model=.")
        if not (args.moments or args.constraints or reward_funcs is not None or reward_model is not None):
            raise ValueError("Nothing is declared, so the target is the model. Give moments, constraints or a reward.")
        model, tokenizer = load_policy(args, model, processing_class, peft_config, quantization_config)
        self._settings = copy.deepcopy((model.config.to_dict(), model.generation_config))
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
        sharded = is_sharded(self.accelerator)
        self.policy, reference = policy_and_reference(
            model,
            ref_model,
            tokenizer,
            precision_of(args),
            sharded,
            max_new_tokens=args.max_completion_length,
            temperature=args.temperature,
            stop_ids=args.eos_token_id,
            max_prompt_length=args.max_prompt_length,
            chat_template_kwargs=args.chat_template_kwargs,
            chunk_tokens=args.chunk_tokens,
        )
        self.target = Target(
            reference,
            features=args.features,
            moments=args.moments,
            constraints=args.constraints,
            moments_by=args.moments_by,
            reward_funcs=reward_funcs,
            reward_weights=args.reward_weights,
            reward_processing_classes=reward_processing_classes,
            beta=args.beta,
        )
        separate = [] if ref_model is None else [reference.network.model]
        world = World(args.process_index, args.world_size)
        self.target.world = replace(world, whole=lambda: whole(self.model_wrapped, *separate)) if sharded else world
        self._prepare_prompts()

        objective = Objective(
            self.target, self._divergence(), args.token_credit, args.match_moments, args.constraint_rate, args.seed
        )
        sampler = None if proposal is None else as_sampler(proposal, reference)
        self.engine = Engine(self.policy, self.target, objective, sampler, lagged=args.proposal == "lagged")
        self._fit_sampler = sampler or Sampler(reference)
        find_rate = args.auto_learning_rate and optimizers[0] is None
        self.supervisor = Supervisor(self.engine, args, find_rate, can_restore=not self.is_deepspeed_enabled)
        self.updater = Updater(
            self.policy, self.accelerator, self.target.world, args.per_device_train_batch_size, args.epsilon
        )
        self._figures: dict[str, list[float]] = defaultdict(list)
        self._pool: Rollout | None = None
        self._last_batch: Rollout | None = None
        self._base_samples: tuple[Any, Rollout] | None = None
        self.evaluation: Evaluation | None = None
        self.target.scorer_extras = {
            "trainer_state": self.state,
            "log_metric": lambda name, value: self._figures[name].append(float(value)),
            "log_extra": lambda column, values: None,
        }

    def _divergence(self) -> Any:
        args = self.args
        pointwise = args.constraints or any(low == 1 or high == 0 for low, high in self.target.bounds.T)
        if args.constraint_rate and not pointwise:
            raise ValueError("constraint_rate is set, but there are no constraints.")
        if args.divergence is not None:
            return args.divergence
        return "reverse_kl" if self.target.declaration.rewards and not pointwise else "js"

    def _prepare_prompts(self) -> None:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        self.prompts = PromptStream(self.train_dataset, self.policy.encode, seed)
        self.prompts.check()
        samples = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        self.num_generations = args.num_generations or self.prompts.generations(samples)
        if samples % self.num_generations:
            raise ValueError(
                f"num_generations={self.num_generations} must divide the {samples} completions of a step "
                "(per_device_train_batch_size × gradient_accumulation_steps × processes)."
            )
        self._prompts_per_step = samples // self.num_generations
        epoch = self.prompts.steps_per_epoch(self._prompts_per_step)
        if args.auto_length:
            args.max_steps = max(DEFAULT_STEPS, epoch or 0)
        if args.max_steps < 0 and (epoch is None or self.train_dataset is None):
            raise ValueError("Epochs need a dataset with a length. Set max_steps instead of num_train_epochs.")
        self._steps_per_epoch = args.max_steps if epoch is None or self.train_dataset is None else epoch

    def fit(self) -> FitReport:
        """Fit λ now, which `train` and `evaluate` otherwise do when they first need it."""
        self._fit(self.train_dataset)
        return self.target.report

    def _fit(self, prompts: Any, adapt: Any = None) -> None:
        """Fit the groups that have no λ yet."""
        args, target = self.args, self.target
        if target.report.groups and args.moments_by is None:
            return
        fitter = Fitter(target, args.fit_samples, args.max_fit_samples, args.seed)
        pool = fitter.fit(prompts, self._fit_sampler, adapt)
        self._pool = self._pool or pool
        self.engine.objective.check()

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        """Train, or resume from a checkpoint: a folder, or True for the last complete one in `output_dir`."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.latest(self.args.output_dir)
        self._resumed = bool(resume_from_checkpoint)
        if resume_from_checkpoint:
            checkpoints.load(Path(resume_from_checkpoint), self.supervisor, self.target, self.args.process_index)
        return super().train(resume_from_checkpoint and str(resume_from_checkpoint), **kwargs)

    def _begin(self) -> None:
        """Fit and warm-start. This runs once Accelerate has prepared the model and the optimizer."""
        self._restore_settings()
        self.updater.model = self.model_wrapped
        self.target.scorer_extras["trainer_state"] = self.state
        self.supervisor.should_stop = False
        if self._resumed or (self.engine.objective.reverse and not self.args.moments):
            return

        def adapt(pool: Rollout) -> Sampler:
            warm_start(self.target, self.updater, self.optimizer, pool, self.args.max_grad_norm)
            return Sampler(self.policy)

        self._fit(self.train_dataset, adapt if self.args.warm_start else None)
        pool, self._pool = self._pool, None
        if pool is not None:
            for start in range(0, len(pool), 256):
                self.engine.objective.credit.read(pool[start : start + 256])
            # A batch from a should hold a few samples that matter to p. If not, learning on-policy starts slowly.
            if (
                self.args.warm_start
                and math.exp(-self.target.report.kl) * self._prompts_per_step * self.num_generations < WARM
            ):
                adapt(pool)

    def get_train_dataloader(self) -> DataLoader:
        """Only a clock for `Trainer`'s loop. `get_batch_samples` takes the prompts by step, which makes resuming exact."""
        ticks: Any = range(self._steps_per_epoch * self.args.gradient_accumulation_steps)
        return DataLoader(ticks, collate_fn=identity)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list[dict], None]:
        """Sample, score and weigh one optimizer step's completions."""
        step, steps = self.state.global_step, self.state.max_steps
        distinct = self.prompts.take(step * self._prompts_per_step, self._prompts_per_step)
        if self.target.steered and any(self.target.group_of(p) not in self.target.report.groups for p in distinct):
            self._fit(distinct)  # A stream has reached a new group.
        prompts = [prompt for prompt in distinct for _ in range(self.num_generations)]
        batch, mine, figures = self.engine.weigh(
            lambda: self.engine.roll_out(prompts, self.args.seed, step), step, steps
        )
        self._record(figures)
        self._last_batch = batch
        admitted = self.supervisor.admit(batch, step, steps, self.optimizer, self.lr_scheduler)
        # The updater accumulates over its own chunks, so one micro-batch carries the whole step.
        return [*[{}] * (num_batches - 1), {"rollout": mine} if admitted else {}], None

    def training_step(self, model: Any, inputs: dict, num_items_in_batch: Any = None) -> torch.Tensor:
        """Take all but the last of this batch's optimizer steps, and leave that one's gradient for `Trainer`."""
        args, progress = self.args, []
        if inputs:
            seed = args.seed, self.state.global_step
            for part in minibatches(inputs["rollout"], args.num_iterations, args.num_mini_batches, *seed):
                if progress:
                    self.updater.step(self.optimizer, args.max_grad_norm)
                progress.append(self.updater.backward(part, fresh=not progress))
            self._record_update(progress)
        return torch.tensor(statistics.fmean([p.loss for p in progress] or [0.0]), device=args.device)

    def _record_update(self, progress: list[Progress]) -> None:
        if len(progress) > 1:
            self._record({"clip_ratio": statistics.fmean(p.clipped for p in progress)})

    def _end_step(self) -> None:
        self._record(self.supervisor.after_update(self.optimizer, self.lr_scheduler))
        self.control.should_training_stop |= self.supervisor.should_stop

    def _record(self, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._figures[name].append(value)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update({name: statistics.fmean(values) for name, values in sorted(self._figures.items())})
            self._figures.clear()
            if self.args.log_completions and self._last_batch is not None:
                self._print(self._last_batch)
        super().log(logs, start_time)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> dict:
        """Moments, divergences and ESS on fresh samples. Each estimate has its standard error under `<name>_se`."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, Mapping):
            parts = [self.evaluate(part, ignore_keys, f"{metric_key_prefix}_{name}") for name, part in dataset.items()]
            return {name: value for part in parts for name, value in part.items()}
        prompts, seed = self._evaluation_prompts(dataset), self.args.seed
        if self.args.moments:
            self._fit(self.train_dataset if not self.target.report.groups else prompts)
            self._fit(prompts)
        keys = [prompt.key for prompt in prompts]
        if self._base_samples is None or self._base_samples[0] != keys:
            self._base_samples = keys, draw_many(self.target, prompts, Sampler(self.target.reference), seed, "base")
        self.evaluation = evaluate(self.target, self.policy, self._base_samples[1], seed + self.state.global_step)
        if not self.evaluation.figures["trusted"]:
            warnings.warn(
                f"With {self.evaluation.figures['ess_per_prompt']:.1f} effective samples per prompt, KL(p‖π), TVD and "
                "log Z are too biased to trust. The moments and KL(π‖a) are sound. Raise eval_samples.",
                stacklevel=2,
            )
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in self.evaluation.metrics().items()}
        self._print(self.evaluation.samples)
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _evaluation_prompts(self, dataset: Any) -> list[Prompt]:
        """Every prompt of an evaluation set, or a sample of the training set, each equally often."""
        wanted = 10**9 if dataset is not None else max(1, self.args.eval_samples // 64)
        groups, _ = select_prompts(self.target, self.train_dataset if dataset is None else dataset, wanted, 0)
        prompts = [prompt for own in groups.values() for prompt in own]
        return [prompt for prompt in prompts for _ in range(math.ceil(self.args.eval_samples / len(prompts)))]

    def _print(self, batch: Rollout) -> None:
        if self.is_world_process_zero() and self.args.num_completions_to_print and not self.args.disable_tqdm:
            shown = batch[torch.linspace(0, len(batch) - 1, min(len(batch), self.args.num_completions_to_print)).long()]
            declared = self.target.declaration
            values = torch.cat([shown.features, shown.rewards], 1).T.tolist()
            columns = dict(zip([*declared.features, *declared.rewards], values, strict=True))
            contents = [prompt.content for prompt in shown.prompts]
            print_prompt_completions_sample(contents, shown.completions, columns, None, self.state.global_step)

    def _restore_settings(self) -> None:
        """`Trainer` rewrites the model's special tokens and turns its cache off. Only the temperature is ours to save."""
        config, generation = self._settings
        base = self.policy.network.base
        for name in ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache"):
            if name in config:
                setattr(base.config, name, config[name])
        base.generation_config = copy.deepcopy(generation)
        if self.args.temperature != 1:
            base.generation_config.update(do_sample=True, temperature=self.args.temperature)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        self._restore_settings()
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            folder = output_dir or self.args.output_dir
            self.target.save_pretrained(folder)
            if self.args.temperature != 1:
                self.policy.network.base.generation_config.save_pretrained(folder)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        if self.args.should_save or self.is_fsdp_enabled:
            checkpoints.save(folder, self.supervisor, self.args.process_index)
        super()._save_checkpoint(model, trial)

    def _send_telemetry(self) -> None:
        """Nothing about a run is reported to anyone."""


WARM = 2


class _Hooks(TrainerCallback):
    def __init__(self, trainer: DistributionalTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer._begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer._end_step()
