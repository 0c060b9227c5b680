"""What a scorer makes of a text before any threshold, which says more than its verdict does."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import logit

from ..kinds import Fields, ScorerFunction
from .base import And, Not, Or
from .calling import call_scorers
from .models import Classifier

# The log-odds that a plain yes or no counts for, beside a classifier's.
_SURE = 8.0


def grades(
    name: str, scorer: ScorerFunction, columns: Mapping[str, list], extras: Fields, labels: Sequence[str] = ()
) -> np.ndarray:
    """Numbers that rise with the scorer's value, `(samples, 1)`, or with each of its `labels`, `(samples, labels)`.

    A classifier gives its log-odds, and so does any scorer of probabilities. They only guide a search for the target,
    and never define it.
    """
    if isinstance(scorer, Classifier) and type(scorer).__call__ is Classifier.__call__:
        return scorer.log_odds(labels, **columns)
    if isinstance(scorer, And | Or | Not):
        parts = np.stack([grades(name, part, columns, extras) for part in scorer.scorers])
        sure = np.isin(parts, (0, 1)).all((1, 2))
        if not sure.all():
            parts[sure] *= _SURE
        if isinstance(scorer, And):
            return parts.mean(0)  # Each part may be met by a token of its own.
        return parts.max(0) if isinstance(scorer, Or) else 1 - parts.max(0)
    values = call_scorers({name: scorer}, columns, extras)[name]
    if labels:
        return (values[:, None] == np.array(labels, dtype=object)).astype(float)
    values = values.astype(float)[:, None]
    return logit(values) if ((values > 0) & (values < 1)).all() else values
