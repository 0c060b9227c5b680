"""Share work among Accelerate's processes, so that each ends up with every result or every one fails."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from accelerate.utils import gather_object
from torch import Tensor

from .prompts import Ids

if TYPE_CHECKING:
    from .model import LanguageModel

_SHARED = "Every process stops here."


def is_shared(error: BaseException) -> bool:
    """Whether every process has raised at this point, so that they can still communicate."""
    return _SHARED in getattr(error, "__notes__", ())


@dataclass(frozen=True)
class World:
    """The processes that work together. `whole` is a context in which each holds all of a sharded model's weights."""

    rank: int = 0
    size: int = 1
    whole: Callable[[], AbstractContextManager] = nullcontext

    def share(self, items: int) -> slice:
        return slice(items * self.rank // self.size, items * (self.rank + 1) // self.size)

    def gather[Result](self, work: Callable[[], Result]) -> list[Result]:
        """Each process's result of `work`, which must not communicate itself."""
        if self.size == 1:
            return [work()]
        try:
            outcome: tuple = work(), None
        except Exception as error:
            gather_object([(None, f"{type(error).__name__}: {error}")])
            error.add_note(_SHARED)
            raise
        outcomes = gather_object([outcome])
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                theirs = RuntimeError(f"Process {rank} failed with {failure}")
                theirs.add_note(_SHARED)
                raise theirs
        return [result for result, _ in outcomes]

    def run_models[Result](self, work: Callable[[], Result]) -> list[Result]:
        """As `gather`, for work that runs models: processes may then make unequal numbers of passes."""
        with self.whole():
            return self.gather(work)

    def score(self, lm: LanguageModel, prompts: list[Ids], ids: Tensor, lengths: Tensor) -> Tensor:
        """`lm.score` of sequences that every process holds, each scoring its share."""
        rows = self.share(len(prompts))
        return torch.cat(self.run_models(lambda: lm.score(prompts[rows], ids[rows], lengths[rows])))
