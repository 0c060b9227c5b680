"""P(x|c) = a(x|c) · b(x,c) · exp(λ·φ(x,c) + r(x,c)/β)."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..kinds import Completion, Constraints, Corpus, Fields, Moment, Prompts, Record, ScorerSpec
from ..lm.checks import choose_shortcuts
from ..lm.kinds import ModelSource, Rewards, TokenizerSource
from ..lm.loading import load_model, load_tokenizer
from ..lm.model import LanguageModel
from ..lm.prompts import Prompt
from ..lm.served import ServedModel
from ..maths.groups import index_of
from ..scorers.base import suggestion
from ..scorers.calling import call_scorers, require_binary, text_of
from ..served import Served
from . import saving
from .corpus import corpus_features
from .declaration import declare, describe
from .fit import FitReport
from .fitting import Fitter, UnreachableError
from .population import Population
from .proposal import Proposal, Sampler, as_sampler
from .records import Completions, Drawn, Scored, Scores, total
from .scoring import given_completions, scorer_columns


class Target:
    """The distribution nearest to a model that obeys a declaration.

    Args:
        model: The base model a: a name, folder, model or `Served`. It must not be trained afterwards.
        processing_class: Its tokenizer, if that is not stored with it.
        features: Scorers by name.
        moments: Per feature, a mean or `(low, high)` with None for an open side. Or a corpus, whose means to match.
        constraints: Binary features, by name or as scorers, that must always be 1.
        moments_by: None for moments on average over prompts; `"prompt"` or a column for moments in each group.
        reward_funcs: Scorers, reward models or their names, as in TRL.
        reward_weights: Their weights in the sum r.
        reward_processing_classes: The reward models' tokenizers.
        beta: The KL coefficient of r.
        temperature: Tempers a, so it is part of the target.
        max_completion_length: The length cap, in tokens.
        eos_token_id: Tokens that end a completion. None means the model's; `[]` means none.
        max_prompt_length: If set, longer prompts keep their last tokens.
        chat_template_kwargs: Passed to the chat template.
        model_init_kwargs: For `from_pretrained`, when `model` is a name: `dtype`, `quantization_config`, `device_map`,
            `revision`, `token` and so on. Proposals and audited models that are given by name inherit them.
    """

    def __init__(
        self,
        model: ModelSource,
        processing_class: TokenizerSource = None,
        *,
        features: Mapping[str, ScorerSpec] | None = None,
        moments: Mapping[str, Moment] | Corpus | None = None,
        constraints: Constraints = None,
        moments_by: str | None = None,
        reward_funcs: Rewards = None,
        reward_weights: Sequence[float] | None = None,
        reward_processing_classes: TokenizerSource | Sequence[TokenizerSource] = None,
        beta: float = 0.05,
        temperature: float = 1.0,
        max_completion_length: int = 32,
        eos_token_id: int | Sequence[int] | None = None,
        max_prompt_length: int | None = None,
        chat_template_kwargs: Fields | None = None,
        model_init_kwargs: Fields | None = None,
    ) -> None:
        if not 0 < beta < math.inf:
            raise ValueError(f"beta={beta} must be positive: otherwise a·exp(r/β) is not a distribution.")
        corpus = None if isinstance(moments, Mapping | str | None) else moments
        self.declaration = declare(
            features,
            cast(Mapping | None, moments) if corpus is None else None,
            constraints,
            moments_by,
            reward_funcs,
            reward_weights,
            reward_processing_classes,
            (model_init_kwargs or {}).get("token"),
        )
        self.beta = beta
        if isinstance(model, Served):
            model = ServedModel(
                model, max_completion_length, temperature, eos_token_id, max_prompt_length, chat_template_kwargs
            )
        elif not isinstance(model, LanguageModel):
            model = load_model(model, model_init_kwargs, frozen=True)
            model = LanguageModel(
                model,
                load_tokenizer(processing_class, model),
                max_completion_length,
                temperature,
                eos_token_id,
                max_prompt_length,
                chat_template_kwargs,
            )
            choose_shortcuts(model)
        self.reference: LanguageModel = model
        self.report = FitReport()
        # The prompts that each group's moments are an average over. They are not saved.
        self.populations: Mapping[str, Population] = {}
        # Keywords for scorers that are not per sample, such as `trainer_state`.
        self.scorer_extras: Record = {}
        self.corpus = corpus
        if corpus is not None:
            self.match_corpus()

    def match_corpus(self) -> None:
        """Give every feature that is not a constraint its mean over the corpus."""
        declared = self.declaration
        if declared.moments_by is not None:
            raise ValueError("A corpus gives one mean per feature, so it cannot be combined with moments_by.")
        means = dict(
            zip(declared.features, corpus_features(self, cast(Corpus, self.corpus)).mean(0).tolist(), strict=True)
        )
        moments = {name: (mean, mean) for name, mean in means.items() if name not in declared.constraints}
        self.declaration = replace(declared, moments=moments)

    def fit(
        self,
        prompts: Prompts = None,
        proposal: Proposal | ModelSource | None = None,
        num_samples: int | None = None,
        max_samples: int | None = None,
        seed: int = 0,
    ) -> FitReport:
        """Find λ. Raises `UnreachableError` if the moments contradict each other or cannot be reached.

        Args:
            prompts: Strings, chats, rows or a dataset. None means unconditional generation.
            proposal: A `Proposal` or model that meets rare features more often than a does.
            num_samples: The size of the first pool, which grows while it is too thin. None starts at 1,024, and spends
                up to 32,768 on bringing the moments within 2 points. Sampling refines λ if it needs more.
            max_samples: The most draws. None means 131,072.
            seed: Fixes the samples.
        """
        self.report, self.populations = FitReport(), {}
        Fitter(self, num_samples, max_samples, seed).fit(prompts, as_sampler(proposal, self.reference))
        return self.report

    def cover(
        self,
        prompts: Prompts | Population,
        num_samples: int | None = None,
        max_samples: int | None = None,
        seed: int = 0,
    ) -> None:
        """Fit λ for any group of these prompts that has none, and keep the others.

        A loaded target also learns from this which prompts to refine λ on.
        """
        if self.declaration.moments:
            Fitter(self, num_samples, max_samples, seed).fit(prompts, Sampler(self.reference))

    @property
    def lambdas(self) -> Record:
        """λ by feature; with `moments_by`, by feature and then group."""
        self.require_fit()
        return self.report.lambdas

    def log_score(self, prompts: Prompts, completions: Sequence[Completion]) -> Tensor:
        """The unnormalised log P(x|c) in float64; `-inf` where a constraint fails or a cannot produce x.

        Args:
            prompts: One per completion, or one for all. None means unconditional.
            completions: Token ids, which are exact, or text. Text is tokenised, and gets an end-of-sequence token
                unless it fills the length cap.
        """
        self.require_fit()
        batch = self.given(prompts, completions)
        stops = torch.isin(batch.ids, torch.tensor(self.reference.stop_ids, dtype=torch.long)) & batch.mask
        impossible = stops.sum(1) > stops.gather(1, batch.lengths[:, None] - 1)[:, 0]
        return (total(self.reference.score(*batch.sequences)) + self.score(batch)).masked_fill(impossible, -math.inf)

    def save_pretrained(self, folder: str | Path) -> None:
        """Write `target.json`."""
        saving.save(self, Path(folder))

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | Path,
        model: ModelSource | None = None,
        processing_class: TokenizerSource = None,
        scorers: Mapping[str, ScorerSpec] | None = None,
        model_init_kwargs: Fields | None = None,
        **hub_kwargs: object,
    ) -> "Target":
        """Load a saved target. No code in it is ever run.

        Args:
            name_or_folder: A folder or Hub repository with a `target.json`.
            model: The base model, if it cannot be loaded by its recorded name. It is checked against the record.
            processing_class: Its tokenizer.
            scorers: By name, the scorers that could not be saved: your own functions and `evaluate` metrics.
            model_init_kwargs: For loading the base model, such as its `dtype`.
            **hub_kwargs: `revision`, `token` and the like, for the repository. The token serves the base model too.
        """
        return saving.load(cls, name_or_folder, model, processing_class, scorers or {}, hub_kwargs, model_init_kwargs)

    @property
    def steered(self) -> list[str]:
        """The features that have a λ."""
        declared = self.declaration
        return [
            name for name in declared.moments if name not in self.report.pinned and name not in declared.constraints
        ]

    @property
    def required(self) -> dict[str, float]:
        """The value that b demands of each constrained feature."""
        return {**dict.fromkeys(self.declaration.constraints, 1.0), **self.report.pinned}

    @property
    def constrained(self) -> bool:
        """Whether b forbids anything."""
        return bool(self.required or self.report.exhaustive)

    @property
    def bounds(self) -> np.ndarray:
        """The lows and highs of the steered features, `(2, steered)`."""
        moments = dict(self.declaration.moments)
        for family in self.report.exhaustive:
            whole = sum(moments[name][0] for name in family)
            moments.update({name: (moments[name][0] / whole,) * 2 for name in family})
        return np.array([moments[name] for name in self.steered]).reshape(-1, 2).T

    def require_fit(self) -> None:
        if self.declaration.moments and not self.report.groups:
            raise RuntimeError("This target has moments, but no λ yet. Call fit() first.")

    def group_of(self, prompt: Prompt) -> str:
        """The name of the group whose λ applies."""
        column = self.declaration.moments_by
        if column is None:
            return ""
        if column == "prompt":
            return text_of(prompt.content)
        if prompt.columns.get(column) is None:
            hint = "Its value is missing." if column in prompt.columns else suggestion(column, prompt.columns)
            raise ValueError(f"moments_by={column!r} is not a column of prompt {text_of(prompt.content)!r}. {hint}")
        return str(prompt.columns[column])

    def given(self, prompts: Prompts, completions: Iterable[Completion], truncate: bool = False) -> Scored:
        """Completions from elsewhere, with their features and rewards. `truncate` cuts them at the length cap."""
        return self.with_scores(given_completions(self.reference, prompts, completions, truncate))

    def with_scores(self, batch: Completions) -> Scored:
        declared, columns = self.declaration, scorer_columns(self.reference, batch)
        completions = columns["completions"]
        features = call_scorers(declared.features, columns, self.scorer_extras)
        for name in declared.constraints:
            require_binary(name, features[name], completions, "a constraint")
        for name in declared.moments:
            if features[name].dtype == bool:
                self.require_share(name)
        rewards = call_scorers(declared.rewards, columns, self.scorer_extras)
        phi, r = (torch.tensor(np.array([*v.values()], float).reshape(-1, len(batch)).T) for v in (features, rewards))
        return Scored(batch.prompts, batch.ids, batch.lengths, completions, phi, r)

    def values(self, batch: Scores, names: Sequence[str]) -> Tensor:
        return batch.features[:, [self.declaration.column(name) for name in names]]

    def returns_booleans(self, name: str, example: Completions) -> bool:
        scorer, columns = {name: self.declaration.features[name]}, scorer_columns(self.reference, example)
        return call_scorers(scorer, columns, self.scorer_extras)[name].dtype == bool

    def require_share(self, name: str) -> None:
        """Refuse a goal that is no share, for a feature that is binary."""
        goal = self.declaration.moments[name]
        if outside := [side for side in goal if math.isfinite(side) and not 0 <= side <= 1]:
            hint = f" For {outside[0]:g}%, write {outside[0] / 100:g}." * (1 < outside[0] <= 100)
            raise UnreachableError(
                f"The goal gives {name!r} a mean of {describe(*goal)}, but that feature is binary, so its mean lies "
                f"between 0 and 1.{hint}"
            )

    def conditions(self, batch: Scores) -> dict[str, Tensor]:
        """A mask for each factor of b."""
        declared, found = self.declaration, {}
        for name, values in zip(self.required, self.values(batch, list(self.required)).T, strict=True):
            low, high = (1.0, 1.0) if name in declared.constraints else declared.moments[name]
            found[name] = (low <= values) & (values <= high)
        for family in self.report.exhaustive:
            found[" or ".join(family)] = self.values(batch, family).sum(1) == 1
        return found

    def passes(self, batch: Scores) -> Tensor:
        """b, as a mask."""
        return torch.stack([torch.ones(len(batch.features), dtype=torch.bool), *self.conditions(batch).values()]).all(0)

    def reward(self, batch: Scores) -> Tensor:
        return batch.rewards @ torch.tensor(self.declaration.reward_weights, dtype=torch.float64)

    def coefficients(self, batch: Scored) -> Tensor:
        """Each sample's λ, `(samples, steered)`."""
        index, groups = index_of(map(self.group_of, batch.prompts))
        return self.lambdas_of(groups)[index]

    def lambdas_of(self, groups: list[str]) -> Tensor:
        """`(groups, steered)`."""
        if not self.steered:
            return torch.zeros(len(groups), 0, dtype=torch.float64)
        for group in groups:
            if group not in self.report.groups:
                raise ValueError(f"There is no λ for group {group!r}. Fit the target on prompts that include it.")
        fits = [self.report.groups[group] for group in groups]
        return torch.tensor([[fit.lambdas[name] for name in self.steered] for fit in fits], dtype=torch.float64)

    def untilted(self, batch: Scores) -> Tensor:
        """log b + r/β."""
        return (self.reward(batch) / self.beta).masked_fill(~self.passes(batch), -math.inf)

    def tilts(self, batch: Scored) -> Tensor:
        """λ·φ."""
        return (self.coefficients(batch) * self.values(batch, self.steered)).sum(1)

    def score(self, batch: Scored, tilted: bool = True) -> Tensor:
        """log b + λ·φ + r/β; without λ·φ if not `tilted`."""
        return self.untilted(batch) + self.tilts(batch) if tilted else self.untilted(batch)

    def log_weights(self, batch: Drawn, tilted: bool = True) -> Tensor:
        """log P − log q."""
        return total(batch.log_a) - total(batch.log_q) + self.score(batch, tilted)
