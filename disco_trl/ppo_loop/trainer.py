"""`generate`, `step` and `log_stats`, on the same step as `DistributionalTrainer`."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from datasets import Dataset
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, set_seed

from ..critics.base import Rollout
from ..devices import is_movable
from ..ebm.records import Scored, total
from ..ebm.target import Target
from ..learning.assembly import assemble
from ..learning.records import Clock, Update
from ..learning.update import Progress, Updater, minibatches
from ..lm.adapters import save_active
from ..lm.export import generation_config
from ..lm.loading import load_tokenizer
from ..lm.model import padded
from ..lm.prompts import Prompt
from ..lm.reopening import MismatchError, check_saved
from ..lm.texts import completion_ids
from ..training.migration import freeze_lower_layers
from ..training.publishing import setting
from ..training.setup import make_trainable, policy_and_reference, precision_of, world_of
from ..training.sharding import is_sharded
from .config import PPOConfig
from .decodings import Decodings
from .generation import Settings, respond
from .models import unwrapped
from .responses import Generated, Ledger, as_ids, refuse
from .scores import KLController, ScoreScaler

_Rows = Sequence[Tensor]
_Scores = Sequence[Tensor | float]
_KEPT_COLUMNS = ("input_ids", "attention_mask", "past_key_values", "label", "query", "response")
_CRITIC_KEYS = ("loss/value", *(f"val/{key}" for key in ["vpred", "error", "clipfrac", "mean", "var", "var_explained"]))


def _given_by_the_script(**columns: object) -> None:
    raise RuntimeError("A loop-style script passes its scores to step().")


class PPOTrainer:
    """Minimises KL(π‖p) for p ∝ a·exp(r/β), which is PPO's objective, on batches that a script collects."""

    def __init__(
        self,
        config: PPOConfig | None = None,
        model: nn.Module | None = None,
        ref_model: nn.Module | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        dataset: Dataset | None = None,
        optimizer: Optimizer | None = None,
        data_collator: Callable | None = None,
        num_shared_layers: int | None = None,
        lr_scheduler: LRScheduler | None = None,
        training_data_collator: Callable | None = None,
        **others: object,
    ) -> None:
        if others or not isinstance(config, PPOConfig):
            found = f"the argument {next(iter(others))}" if others else f"a {type(config).__name__} from another module"
            raise TypeError(f"This is the loop-style PPOTrainer, but it got {found}. For train(), use disco_trl.ppo.")
        self.config, self.model, self.ref_model = config, model, ref_model
        project, settings = cast(dict, config.project_kwargs), cast(dict, config.accelerator_kwargs)
        self.accelerator = Accelerator(
            log_with=config.log_with,
            project_config=ProjectConfiguration(**project),
            **settings,
        )
        self.accelerator.init_trackers(config.tracker_project_name, config.to_dict(), config.tracker_kwargs)
        set_seed(config.seed)
        self.current_device, self.current_step = self.accelerator.device, 0
        network = unwrapped(model)
        self.tokenizer = load_tokenizer(tokenizer, network)
        freeze_lower_layers(network, num_shared_layers)
        make_trainable(network)
        if is_movable(network):
            network.to(self.current_device)
        if config.gradient_checkpointing:
            network.gradient_checkpointing_enable({"use_reentrant": False})
        precision, sharded = precision_of(self.accelerator.mixed_precision), is_sharded(self.accelerator)
        self._policy, self._reference = policy_and_reference(
            network, unwrapped(ref_model), self.tokenizer, precision, sharded, max_new_tokens=1
        )
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        optimizer = optimizer or torch.optim.Adam(trained, config.learning_rate, fused=True)
        wrapped, self.optimizer = self.accelerator.prepare(network, optimizer)
        self.lr_scheduler = lr_scheduler

        self._target = Target(self._reference, reward_funcs=_given_by_the_script, beta=config.init_kl_coef)
        self._policy.world = self._reference.world = self._world = world = world_of(self.accelerator, lambda: [wrapped])
        self._learner = assemble(self._policy, self._target, "reverse_kl", seed=config.seed)
        chunk = config.mini_batch_size or config.batch_size
        self._updater = Updater(self._policy, self.accelerator, chunk, config.cliprange, wrapped)
        self._ledger, self._scaler, self.kl_ctl = Ledger(self._policy), ScoreScaler(config), KLController(config)
        self._longest, self._decodings = 1, Decodings(config.batch_size)

        self.is_encoder_decoder = config.is_encoder_decoder = self._policy.network.is_encoder_decoder
        self.is_peft_model = config.is_peft_model = hasattr(network, "peft_config")
        self.is_distributed, config.world_size = world.size > 1, world.size
        config.global_batch_size = config.batch_size * world.size
        config.global_backward_batch_size = (config.backward_batch_size or 0) * world.size
        self.dataset, self.data_collator = dataset, data_collator
        self.dataloader = (
            None if dataset is None else self.accelerator.prepare(self.prepare_dataloader(dataset, data_collator))
        )

    def prepare_dataloader(self, dataset: Dataset, data_collator: Callable | None = None) -> DataLoader:
        if self.config.remove_unused_columns and hasattr(dataset, "remove_columns"):
            dataset = dataset.remove_columns([name for name in dataset.column_names if name not in _KEPT_COLUMNS])
        if len(dataset) < self.config.batch_size:
            raise ValueError(
                f"batch_size={self.config.batch_size} exceeds the {len(dataset)} rows, so no batch is whole."
            )
        return DataLoader(dataset, self.config.batch_size, shuffle=True, collate_fn=data_collator, drop_last=True)

    def generate(
        self,
        query_tensor: Tensor | Sequence[Tensor],
        length_sampler: Callable[[], int] | None = None,
        batch_size: int = 4,
        return_prompt: bool = True,
        generate_ref_response: bool = False,
        **kwargs: Any,
    ) -> Any:
        """For one query, a tensor `(1, n)`; for a list, a list of unpadded tensors, cut after EOS.

        `batch_size` queries share each draw of `length_sampler`. Decoding itself is batched as widely as memory allows.
        """
        single = not isinstance(query_tensor, list | tuple)
        if isinstance(query_tensor, Tensor) and query_tensor.dim() != 1:
            refuse(f"generate takes one 1-D query or a list of them, not shape {tuple(query_tensor.shape)}.")
        queries = [as_ids(query, "A query") for query in ([query_tensor] if single else query_tensor)]
        contexts, settings = self._ledger.contexts(queries), Settings.read(kwargs, self._policy)
        if settings.defaulted:
            self._ledger.report(f"Sampling is pure where generate() is not given {', '.join(settings.defaulted)}.")
        if length_sampler is None:
            lengths = [settings.length(1 if self.is_encoder_decoder else len(query)) for query in queries]
        else:
            draws = [int(length_sampler()) for _ in range(0, len(queries), batch_size)]
            lengths = [draws[index // batch_size] for index in range(len(queries))]
        leads = [(self._policy.network.decoder_start,)] * len(queries) if self.is_encoder_decoder else queries
        outputs = []
        for lm in [self._policy, *[self._reference] * generate_ref_response]:
            kept = self._decodings if lm is self._policy else None
            with self._world.whole():
                responses = respond(lm, contexts, lengths, settings, self._world.rank, kept)
            if lm is self._policy:
                self._ledger.generated.extend(
                    map(Generated, queries, contexts, leads, responses, [settings] * len(leads), strict=True)
                )
            shown = return_prompt or self.is_encoder_decoder
            rows = [
                torch.tensor(lead * shown + ids, device=self.current_device)
                for lead, ids in zip(leads, responses, strict=True)
            ]
            outputs.append(rows[0][None] if single else rows)
        return tuple(outputs) if generate_ref_response else outputs[0]

    def step(
        self, queries: _Rows, responses: _Rows, scores: _Scores, response_masks: _Rows | None = None
    ) -> dict[str, Any]:
        """Update the policy on one batch of any size, and return PPO's statistics."""
        start, config, read = time.perf_counter(), self.config, []

        def check() -> Tensor:
            read.append(self._read(queries, responses, scores, response_masks))
            return read[0][0].rewards

        rewards = torch.cat(self._world.gather(check))
        batch, mask = read[0]
        batch = replace(batch, rewards=self._scaler(batch.rewards, rewards))
        self._target.beta = beta = self.kl_ctl.value

        with self._world.whole():
            drawn = self._decodings.take(self._policy, batch)
        samples, clock = (
            self._learner.collector.adopt(batch, mask, drawn),
            Clock(self.current_step, config.total_ppo_epochs),
        )
        figures: dict[str, float] = {}
        with self._learner.step(samples, clock, self.optimizer, figures.update) as update:
            assert update is not None  # This front has no guard, so nothing is rolled back.
            progress = self._optimise(replace(update, advantages=update.advantages * mask))
        sums = self._world.gather(lambda: float(update.advantages.sum()))
        figures["advantage"] = sum(sums) / int(samples.batch.lengths.sum())
        self.kl_ctl.update(figures["kl_pi_a"], len(samples.batch))
        self.current_step += 1
        stats = self._statistics(samples.batch, figures, progress, beta)
        if self.lr_scheduler is not None:
            self.lr_scheduler.step()
        return {**stats, "time/ppo/total": time.perf_counter() - start}

    def _read(self, queries: _Rows, responses: _Rows, scores: _Scores, masks: _Rows | None) -> tuple[Scored, Tensor]:
        """The batch, and the mask of the tokens that the policy chose."""
        sizes = {"queries": len(queries), "responses": len(responses), "scores": len(scores)}
        if len({*sizes.values(), len(queries if masks is None else masks)}) > 1 or not len(queries):
            refuse(f"step needs equally many of each, and at least one, but got {sizes}{' and masks' * bool(masks)}.")
        values = [torch.as_tensor(math.nan if score is None else score).detach().double().cpu() for score in scores]
        for index, value in enumerate(values):
            if value.numel() != 1 or not value.isfinite():
                refuse(f"Score {index} is {scores[index]}. Each must be one finite number.")
        given = [as_ids(response, f"Response {index}") for index, response in enumerate(responses)]
        matches = self._ledger.match([as_ids(query, f"Query {index}") for index, query in enumerate(queries)], given)
        rows = [ids[start:stop] for ids, (_, start, stop, _) in zip(given, matches, strict=True)]
        self._longest = max(self._longest, *map(len, rows))
        self._adopt([settings for *_, settings in matches if settings])
        for (context, *_), row in zip(matches, rows, strict=True):
            completion_ids(self._policy, row)
            replace(self._policy.encode, room=self._policy.room(len(row)))([{"input_ids": context, "prompt": ""}])
        prompts, (ids, lengths) = [Prompt(context) for context, *_ in matches], padded(rows, max(map(len, rows)))
        features, rewards = torch.zeros(len(rows), 0, dtype=torch.float64), torch.stack([v.reshape(1) for v in values])
        batch = Scored(prompts, ids, lengths, [""] * len(rows), features, rewards, [{}] * len(rows))
        mask = batch.mask
        for index, kept in enumerate([] if masks is None else masks):
            _, start, stop, _ = matches[index]
            flags = torch.as_tensor(kept).reshape(-1).bool().cpu()
            if len(flags) != len(given[index]) or not flags[start:stop].any():
                refuse(f"Mask {index} must be as long as its response, and keep at least one sampled token.")
            mask[index, : stop - start] = flags[start:stop]
        return batch, mask

    def _adopt(self, used: list[Settings]) -> None:
        """Score at the temperature that drew the responses, and name any setting that biased them."""
        temperatures = {settings.temperature for settings in used} or {self._policy.temperature}
        if len(temperatures) > 1:
            refuse(f"The responses were drawn at temperatures {sorted(temperatures)}, which are different targets.")
        if (temperature := temperatures.pop()) != 1:
            self._ledger.report("The sampling temperature tempers the policy and the reference in step(). PPO used 1.")
        for name in {name for settings in used for name in settings.biased}:
            self._ledger.report(
                f"With {name} as given, responses are not samples of the policy: the gradient is biased."
            )
        for lm in (self._policy, self._reference):
            lm.max_new_tokens = self._longest
            if lm.temperature != temperature:
                lm.temperature = temperature
                lm.use(lm.shortcuts)

    def _optimise(self, batch: Update) -> list[Progress]:
        config, world = self.config, self._world
        progress: list[Progress] = []
        parts = math.ceil(min(world.gather(lambda: len(batch))) / (config.backward_batch_size or 1))
        for part in minibatches(batch, config.ppo_epochs, parts, config.seed, self.current_step):
            progress.append(self._updater.backward(part, fresh=not progress))
            if max(world.gather(lambda: progress[-1].ratio)) > config.ratio_threshold:
                self._ledger.report("A minibatch was skipped: its mean probability ratio exceeded ratio_threshold.")
                self.optimizer.zero_grad()
            else:
                self._updater.step(self.optimizer, config.max_grad_norm)
            if config.early_stopping and len(progress) % parts == 0:
                moved = world.gather(lambda: statistics.fmean(p.kl for p in progress[-parts:]))
                if statistics.fmean(moved) > 1.5 * config.target_kl:
                    break
        return progress

    def _statistics(self, batch: Rollout, figures: dict[str, float], progress: list[Progress], beta: float) -> dict:
        def average(name: str) -> float:
            return statistics.fmean(getattr(entry, name) for entry in progress)

        log_ratio, scores = batch.log_pi - batch.log_a, batch.rewards[:, 0]
        returns = scores[:, None] - beta * log_ratio.flip(1).cumsum(1).flip(1)
        lengths = {"queries": torch.tensor([len(prompt.ids) for prompt in batch.prompts]), "responses": batch.lengths}
        stats = {
            "objective/kl": figures["kl_pi_a"],
            "objective/kl_dist": total(log_ratio).numpy(),
            "objective/kl_coef": beta,
            "objective/effective_kl_coef": beta * self._scaler.deviation,
            "objective/entropy": figures["entropy"],
            "ppo/mean_scores": float(scores.mean()),
            "ppo/std_scores": float(scores.std(correction=len(batch) > 1)),
            "ppo/mean_non_score_reward": -beta * figures["kl_pi_a"] / figures["length"],
            "ppo/learning_rate": self.optimizer.param_groups[0]["lr"],
            "ppo/returns/mean": float(returns[batch.mask].mean()),
            "ppo/returns/var": float(returns[batch.mask].var(correction=0)),
            "ppo/policy/advantages_mean": figures["advantage"],
            "ppo/policy/entropy": figures["entropy"] / figures["length"],
            "ppo/policy/policykl": average("kl"),
            "ppo/policy/approxkl": average("approx_kl"),
            "ppo/policy/clipfrac": average("clipped"),
            "ppo/loss/policy": average("loss"),
            "ppo/loss/total": average("loss"),
            **{f"ppo/{key}": 0.0 for key in _CRITIC_KEYS},
        }
        for name, values in lengths.items():
            stats[f"tokens/{name}_len_mean"] = float(values.double().mean())
            stats[f"tokens/{name}_len_std"] = float(values.double().std(correction=len(batch) > 1))
            stats[f"tokens/{name}_dist"] = values.numpy()
        return stats

    def log_stats(
        self, stats: dict, batch: dict, rewards: Sequence, columns_to_log: Iterable[str] = ("query", "response")
    ) -> None:
        """Send `stats` and the rewards' summary to the trackers, with a table of the columns for Weights & Biases."""
        names = [name for name in columns_to_log if name in batch] if self.config.log_with == "wandb" else []
        mine = [[*(batch[name][i] for name in names), float(reward)] for i, reward in enumerate(rewards)]
        rows = [row for part in self._world.gather(lambda: mine) for row in part]
        values = torch.tensor([row[-1] for row in rows])
        logs = {**stats, "env/reward_mean": float(values.mean()), "env/reward_dist": values.numpy()}
        logs["env/reward_std"] = float(values.std(correction=len(rows) > 1))
        if names and self.accelerator.is_main_process:
            import wandb

            logs["game_log"] = wandb.Table(columns=[*names, "reward"], rows=rows)
        self.accelerator.log(logs, step=self.current_step)

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        """The policy as a plain model or adapter, with its tokenizer, checked against the live one."""
        network = self._policy.network
        with self._sampling_settings():
            network.model.save_pretrained(save_directory, **kwargs)
            network.base.generation_config.save_pretrained(save_directory)
        save_active(network.model, Path(save_directory))
        self.tokenizer.save_pretrained(save_directory)
        if self.accelerator.is_main_process and not is_sharded(self.accelerator):
            try:
                check_saved(network, Path(save_directory))
            except MismatchError as error:
                raise MismatchError(f"{save_directory} does not load as the trained policy: {error}.") from error

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> Any:
        with TemporaryDirectory() as trial:
            self.save_pretrained(trial)
        self.tokenizer.push_to_hub(repo_id, **kwargs)
        with self._sampling_settings():
            return self._policy.network.model.push_to_hub(repo_id, **kwargs)

    def _sampling_settings(self) -> AbstractContextManager:
        """The model's generation config draws from the policy for a while. Lengths are the script's to choose."""
        base = self._policy.network.base
        settings = generation_config(self._policy, base.generation_config)
        settings.max_new_tokens = base.generation_config.max_new_tokens
        return setting(base, generation_config=settings)

    def train(self, *args: object, **kwargs: object) -> None:
        raise TypeError("The loop-style PPOTrainer has step(), not train(). For train(), import from disco_trl.ppo.")
