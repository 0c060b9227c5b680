"""A metric of the `evaluate` library as a scorer."""

import re
from typing import Any

import numpy as np

from .base import Scorer, suggestion
from .calling import text_of


class Metric(Scorer):
    """An `evaluate` metric, computed on each completion. Loading one runs its code, so it is never saved.

    Args:
        metric: A name or path for `evaluate.load`, or a loaded module.
        key: Which of the metric's results to use, if it has several.
        references: The dataset column that holds each prompt's reference, if the metric takes one.
        config_name: The metric's configuration.
        **compute_kwargs: Passed to `compute`.
    """

    def __init__(
        self,
        metric: Any,
        key: str | None = None,
        references: str | None = None,
        config_name: str | None = None,
        **compute_kwargs: Any,
    ) -> None:
        try:
            import evaluate
        except ImportError as error:
            raise ImportError("scorers.Metric needs the `metrics` extra: pip install evaluate") from error
        self.module = evaluate.load(metric, config_name) if isinstance(metric, str) else metric
        # By default, every process that computes a metric shares one cache file.
        self.module.keep_in_memory = True
        self._takes_text = not re.search("int|float|bool|ClassLabel", repr(self.module.features))
        self.key, self.references, self.compute_kwargs = key, references, compute_kwargs

    def __call__(self, prompts: Any = None, completions: Any = (), completion_ids: Any = None, **columns: Any) -> Any:
        if self.references is not None and self.references not in columns:
            raise KeyError(f"the dataset has no column {self.references!r}. {suggestion(self.references, columns)}")
        texts = list(map(text_of, completions))

        references = None if self.references is None else list(columns[self.references])

        def compute(rows: slice, direct: bool = False) -> Any:
            given = {} if references is None else {"references": references[rows]}
            return self._compute(texts[rows], direct, **given)

        def alone(row: int, direct: bool = False) -> Any:
            value = compute(slice(row, row + 1), direct)
            return value[0] if isinstance(value, list) and len(value) == 1 else value

        if len(texts) <= 2:
            return [alone(row) for row in range(len(texts))]
        if _is_one_number(first := compute(slice(1))):
            # A metric that lists a value for each text, as those with a model do, takes them all in one call,
            # unless its values depend on the rest of the batch.
            values = compute(slice(None))
            ends = [*first, alone(len(texts) - 1)]
            if len(values) == len(texts) and np.allclose([values[0], values[-1]], ends, rtol=1e-4):
                return values
        # `compute` puts its inputs through an Arrow table, which costs far more than most metrics. That leaves text as
        # it is, unless the metric takes numbers.
        direct = self._takes_text and all(map(_is_text, references or ())) and compute(slice(1), True) == first
        return [alone(row, direct) for row in range(len(texts))]

    def _compute(self, texts: list[str], direct: bool, **references: list) -> Any:
        features = self.module.features
        first = next(iter(features[0] if isinstance(features, list) else features))  # "predictions", or "data"
        compute = self.module._compute if direct else self.module.compute
        result = compute(**{first: texts}, **references, **self.compute_kwargs)
        key = next(iter(result)) if self.key is None and len(result) == 1 else self.key
        if key not in result:
            raise KeyError(f"choose one of the metric's results with key=. {suggestion(key, result)}")
        return result[key]


def _is_one_number(value: object) -> bool:
    return isinstance(value, list) and len(value) == 1 and isinstance(value[0], float)


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(entry, str) for entry in value))
