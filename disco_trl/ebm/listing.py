"""Where answers can be listed, one teacher-forced pass gives their probabilities with no sampling noise.

A `Choice` accepts more spellings and tokenisations than any list holds. Samples stand for those that are left out.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..lm.model import LanguageModel, padded
from ..lm.prompts import Ids, Prompt
from ..lm.texts import Texts
from ..maths.groups import group_sum
from ..scorers.labels import Choice
from .drawing import draw_many
from .proposal import Sampler
from .records import Completions, Drawn, total

if TYPE_CHECKING:
    from .target import Target

# With more options than this, each is listed only in the letter case that it was given in, with no full stop.
_FEW_OPTIONS = 32
_MOST_STOPS = 4


def choices(target: Target) -> dict[str, Choice]:
    """The features whose answers can be listed."""
    lm, features = target.reference, target.declaration.features
    can_score = not lm.served and lm.stop_ids
    return {name: scorer for name, scorer in features.items() if can_score and isinstance(scorer, Choice)}


def listed_feature(target: Target) -> str | None:
    """The `Choice` whose shares are the target's only goal. Constraints and rewards merely weigh its answers."""
    declared = target.declaration
    names = [name for name in [*declared.goals, *declared.moment_columns] if name not in declared.constraints]
    return names[0] if len(names) == 1 and names[0] in choices(target) else None


class Lister:
    """Writes out the usual spellings of a choice's options, each with every token that ends a completion."""

    def __init__(self, lm: LanguageModel, choice: Choice) -> None:
        self.lm, self.choice, self._texts = lm, choice, Texts(lm)
        self._known: dict[tuple, list[Ids]] = {}

    @classmethod
    def of(cls, target: Target) -> Lister:
        """For a target that has a `listed_feature`."""
        return cls(target.reference, choices(target)[listed_feature(target) or ""])

    def __call__(self, prompts: list[Prompt]) -> tuple[Completions, Tensor]:
        """Each prompt's distinct answers, and the place of each one's prompt among those given."""
        answers = [self._answers(prompt) for prompt in prompts]
        slot = torch.repeat_interleave(torch.tensor(list(map(len, answers))))
        rows = [ids for own in answers for ids in own]
        return Completions([prompts[index] for index in slot.tolist()], *padded(rows, max(map(len, rows)))), slot

    def _answers(self, prompt: Prompt) -> list[Ids]:
        options, found = self.choice.options_of(prompt.columns), []
        few = len(options) <= _FEW_OPTIONS
        for option in options:
            key = option, few, prompt.opening, prompt.spaced, prompt.stop, self._texts.blank.issuperset(prompt.ids)
            if key not in self._known:
                self._known[key] = self._spelled(prompt, option, few)
            found += self._known[key]
        return list(dict.fromkeys(found))

    def _spelled(self, prompt: Prompt, option: str, fully: bool) -> list[Ids]:
        stops, bare = self.lm.stop_ids, option.removesuffix(".") or option
        cases = [bare, bare.lower(), bare[0].upper() + bare[1:]]
        forms = [case + stop for case in cases for stop in ("", ".")] if fully else [option]
        texts = dict.fromkeys(prompt.opening + space + form for form in forms for space in ("", " "))
        written = (tuple(self._texts.ids(prompt, text, truncate=True)) for text in texts)
        whole = [ids for ids in written if ids[-1] in stops and set(stops).isdisjoint(ids[:-1])]
        if not whole:
            raise ValueError(
                f"The option {option!r} and a stop token do not fit in max_completion_length={self.lm.max_new_tokens} "
                "tokens, so no completion could be that option. Raise it."
            )
        return [(*ids[:-1], stop) for ids in whole for stop in dict.fromkeys([ids[-1], *stops[:_MOST_STOPS]])]


def scored_answers(target: Target, answers: Completions) -> Drawn:
    """With the scorers' values and log a, computed in this process."""
    log_a = target.reference.score(*answers.sequences)
    return Drawn(**target.with_scores(answers).columns(), log_q=log_a, log_a=log_a)


def is_listed(batch: Completions, answers: Completions) -> Tensor:
    """Whether each sample is among its prompt's answers."""
    known = set(_keys(answers))
    return torch.tensor([key in known for key in _keys(batch)], dtype=torch.bool)


def _keys(batch: Completions) -> Iterable[tuple[str, Ids]]:
    return zip((prompt.key for prompt in batch.prompts), map(tuple, batch.completion_ids), strict=True)


@dataclass(frozen=True)
class ListedPool:
    """Some prompts' answers, then samples of the rest. A prompt's `log_masses` sum to 1, as the base model's do.

    Attributes:
        slot: The place of each entry's prompt.
        listed: Marks the answers.
        log_masses: An answer's log a. The samples share equally what their prompt's answers leave.
    """

    batch: Drawn
    slot: Tensor
    listed: Tensor
    log_masses: Tensor

    @classmethod
    def of_answers(cls, target: Target, lister: Lister, prompts: list[Prompt]) -> ListedPool:
        lm, (answers, slot) = target.reference, lister(prompts)

        def work() -> Drawn | None:
            own = answers[lm.world.share(len(answers))]
            return scored_answers(target, own) if len(own) else None

        return cls.of(Drawn.join(lm.world.run_models(work)), slot)

    @classmethod
    def of(cls, answers: Drawn, slot: Tensor) -> ListedPool:
        return cls(answers, slot, torch.ones(len(answers), dtype=torch.bool), total(answers.log_a))

    def with_samples(self, target: Target, prompts: list[Prompt], counts: list[int], *seed: object) -> ListedPool:
        """With so many more draws of each prompt from the base model."""
        slot = torch.repeat_interleave(torch.tensor(counts))
        if not len(slot):
            return self
        drawn = draw_many(target, [prompts[index] for index in slot.tolist()], Sampler(target.reference), *seed)
        new = ~is_listed(drawn, self.batch[self.listed])
        batch, slot = Drawn.join([self.batch, drawn[new]]), torch.cat([self.slot, slot[new]])
        listed = torch.cat([self.listed, torch.zeros(int(new.sum()), dtype=torch.bool)])
        log_a = total(batch.log_a)
        left = (1 - group_sum(log_a.exp() * listed, slot)).clamp(min=1e-9)
        each = left / group_sum((~listed).double(), slot).clamp(min=1)
        return ListedPool(batch, slot, listed, torch.where(listed, log_a, each.log()[slot]))

    @property
    def log_ratio(self) -> Tensor:
        """What stands for log a − log q, in estimates that average over each prompt's entries."""
        return self.log_masses + self.slot.bincount().double().log()[self.slot]
