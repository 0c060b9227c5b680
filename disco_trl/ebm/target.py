"""The target as users make, fit and save it, with the model and scorers that it reads completions by."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from ..kinds import Completion, Constraints, Corpus, Fields, GoalColumns, Moment, Prompts, Record, ScorerSpec
from ..lm.checks import choose_shortcuts
from ..lm.kinds import ModelSource, Rewards, TokenizerSource
from ..lm.loading import load_model, load_tokenizer
from ..lm.model import LanguageModel
from ..lm.prompts import Prompt
from ..lm.served import ServedModel
from ..scorers.calling import ScorerError, call_scorers, is_labels, require_binary, require_numbers, text_of
from ..scorers.labels import known_labels
from ..served import Served
from . import saving
from .corpus import corpus_marks
from .declaration import Declaration, declare, describe
from .fit import FitReport
from .fitting import Fitter, UnreachableError
from .goals import read_goal
from .labels import code, codes, indicator
from .population import Population
from .potential import Potential
from .proposal import Proposal, Sampler, as_sampler
from .records import Completions, Marks, Scored, total
from .scoring import given_completions, scorer_columns


class Target(Potential):
    """The distribution nearest to a model that obeys a declaration.

    Args:
        model: The base model a: a name, folder, model or `Served`. It must not be trained afterwards.
        processing_class: Its tokenizer, if that is not stored with it.
        features: Scorers by name.
        moments: Per feature, a mean or `(low, high)` with None for an open side. For a feature that returns
            labels, such a share for each label, or `"uniform"`. Or a corpus, whose means and shares to match.
        moment_columns: Per feature, the column that holds each row's own goal, or a list of one column for each label.
        constraints: Binary features, by name or as scorers, that must always be 1.
        moments_by: None for moments on average over prompts; `"prompt"` or a column for moments in each group.
        reward_funcs: Scorers, reward models or their names, as in TRL.
        reward_weights: Their weights in the sum r.
        reward_processing_classes: The reward models' tokenizers.
        beta: The KL coefficient of r. At 0, the target keeps only the completions with their prompt's highest reward.
            Fits and estimates then take the highest among their samples, and the target cannot be sampled from.
        skip_none_rewards: Let a reward be None, as TRL does. It is left out of that completion's sum.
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
        moment_columns: Mapping[str, GoalColumns] | None = None,
        constraints: Constraints = None,
        moments_by: str | None = None,
        reward_funcs: Rewards = None,
        reward_weights: Sequence[float] | None = None,
        reward_processing_classes: TokenizerSource | Sequence[TokenizerSource] = None,
        beta: float = 0.05,
        skip_none_rewards: bool = False,
        temperature: float = 1.0,
        max_completion_length: int = 32,
        eos_token_id: int | Sequence[int] | None = None,
        max_prompt_length: int | None = None,
        chat_template_kwargs: Fields | None = None,
        model_init_kwargs: Fields | None = None,
    ) -> None:
        if not 0 <= beta < math.inf:
            raise ValueError(f"beta={beta} must be positive, or 0: otherwise a·exp(r/β) is not a distribution.")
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
            moment_columns,
        )
        self.beta, self.skip_none_rewards = beta, skip_none_rewards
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
        # The features that have returned booleans, and those that have returned labels.
        self.booleans: set[str] = set()
        self.labelled: set[str] = set()
        self._row_declarations: dict[str, Declaration] = {}
        self.corpus = corpus
        if corpus is not None:
            self.match_corpus()

    def match_corpus(self) -> None:
        """Give every feature that is not a constraint its mean, or its shares, over the corpus."""
        declared = self.declaration
        if declared.moments_by is not None:
            raise ValueError("A corpus gives one mean per feature, so it cannot be combined with moments_by.")
        marks = corpus_marks(self, cast(Corpus, self.corpus))
        means: Record = dict(zip(declared.features, marks.features.mean(0).tolist(), strict=True))
        for name in marks.labels[0]:
            counts = Counter(labels[name] for labels in marks.labels)
            means[name] = {label: count / len(marks) for label, count in sorted(counts.items())}
        free = {name: scorer for name, scorer in declared.features.items() if name not in declared.constraints}
        goals = {name: read_goal(f"The corpus's {name!r}", means[name], scorer) for name, scorer in free.items()}
        self.declaration = replace(declared, goals=goals)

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
        if self.declaration.has_goals:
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
        self.require_score()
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
    ) -> Target:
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
    def constrained(self) -> bool:
        """Whether b forbids anything."""
        declared = self.declaration
        banned = any(not high for shares in declared.shares.values() for _, high in shares.values())
        by_row = declared.moment_columns and any(
            RowTarget(self, own).constrained for own in islice(self._row_declarations.values(), 64)
        )
        return bool(self.required or self.report.exhaustive or declared.closed or banned or by_row)

    def within(self, prompt: Prompt, number: int | None = None) -> Self:
        """The target as it applies to this prompt, with its row's goals. Errors give the row's `number`."""
        declared = self.declaration
        if not declared.moment_columns:
            return self
        cells = [prompt.columns.get(column) for column in declared.goal_columns]
        key = repr((cells, [known_labels(declared.features[name], prompt.columns) for name in declared.moment_columns]))
        if key not in self._row_declarations:
            start = repr(text_of(prompt.content)[:60])
            where = f"the row of {start}" if number is None else f"row {number} ({start})"
            self._row_declarations[key] = declared.for_row(prompt.columns, where)
        return cast(Self, RowTarget(self, self._row_declarations[key]))

    def given(self, prompts: Prompts, completions: Iterable[Completion], truncate: bool = False) -> Scored:
        """Completions from elsewhere, with their features and rewards. `truncate` cuts them at the length cap."""
        return self.with_scores(given_completions(self.reference, prompts, completions, truncate))

    def with_scores(self, batch: Completions) -> Scored:
        declared, columns = self.declaration, scorer_columns(self.reference, batch)
        completions = columns["completions"]
        features = call_scorers(declared.features, columns, self.scorer_extras)
        for name in declared.constraints:
            require_binary(name, features[name], completions, "a constraint")
        self.booleans.update(name for name, values in features.items() if values.dtype == bool)
        distinct = dict.fromkeys(batch.prompts) if declared.moment_columns else batch.prompts[:1]
        for own in map(self.within, distinct):
            own._check_kinds(features)
        rewards = call_scorers(declared.rewards, columns, self.scorer_extras, self.skip_none_rewards)
        for name, values in rewards.items():
            require_numbers(name, values, "a reward")
        labelled = {name: values for name, values in features.items() if is_labels(values)}
        self.labelled.update(labelled)
        labels = [{name: values[row] for name, values in labelled.items()} for row in range(len(batch))]
        features |= {name: codes(values).numpy() for name, values in labelled.items()}
        phi, r = (torch.tensor(np.array([*v.values()], float).reshape(-1, len(batch)).T) for v in (features, rewards))
        return Scored(batch.prompts, batch.ids, batch.lengths, completions, phi, r, labels)

    def _check_kinds(self, features: Mapping[str, np.ndarray]) -> None:
        for name, goal in self.declaration.goals.items():
            if not isinstance(goal, dict):
                require_numbers(name, features[name], "a feature with a mean for its goal")
                if features[name].dtype == bool:
                    self.require_share(name)
            elif not is_labels(features[name]):
                raise ScorerError(
                    f"{name!r} has shares by label, but its scorer returned {features[name][0]}, which is no string. "
                    "Return labels, wrap it in scorers.Bins, or give it a mean."
                )

    def numbers(self, batch: Scored | Marks) -> dict[str, Tensor]:
        """Each feature's values, or for a label feature, an indicator for each label that is fixed or seen."""
        declared, found = self.declaration, {}
        for name, column in zip(declared.features, batch.features.T, strict=True):
            if name not in batch.labels[0]:
                found[name] = column
                continue
            labels = dict.fromkeys([*self.fixed_labels(name), *sorted({own[name] for own in batch.labels})])
            found |= {indicator(name, label): (column == code(label)).double() for label in labels}
        return found

    def fixed_labels(self, name: str) -> list[str]:
        """A feature's labels that are known without samples: the declared ones, then the scorer's own."""
        declared = self.declaration
        return list(dict.fromkeys([*declared.shares.get(name, ()), *(known_labels(declared.features[name]) or ())]))

    def readable(self, batch: Scored) -> list[dict[str, float | str]]:
        """Each sample's features by name, as its scorers gave them: numbers, booleans or labels."""
        named = (zip(self.declaration.features, values, strict=True) for values in batch.features.tolist())
        return [
            {name: bool(value) if name in self.booleans and value in (0, 1) else value for name, value in pairs} | own
            for pairs, own in zip(named, batch.labels, strict=True)
        ]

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


class RowTarget(Target):
    """A target with one row's goals in its declaration. All else, the fit included, is read from the whole target."""

    def __init__(self, whole: Target, declaration: Declaration) -> None:
        self.whole, self.declaration = whole, declaration

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "whole"), name)

    @property
    def required(self) -> dict[str, float]:
        """A row's goal of always or never is a constraint, if the scorer returns booleans."""
        goals = {name: goal for name, goal in self.declaration.moments.items() if name in self.booleans}
        return super().required | {name: float(low >= 1) for name, (low, high) in goals.items() if low >= 1 or not high}
