"""A metric of the `evaluate` library as a scorer."""

from typing import Any

from .base import Scorer, suggestion
from .calling import text_of


class Metric(Scorer):
    """An `evaluate` metric, computed on each completion alone. Loading one runs its code, so it is never saved.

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
        self.key, self.references, self.compute_kwargs = key, references, compute_kwargs

    def __call__(self, prompts: Any = None, completions: Any = (), completion_ids: Any = None, **columns: Any) -> Any:
        if self.references is None:
            return [self._compute(text_of(completion)) for completion in completions]
        if self.references not in columns:
            raise KeyError(f"the dataset has no column {self.references!r}. {suggestion(self.references, columns)}")
        pairs = zip(completions, columns[self.references], strict=True)
        return [self._compute(text_of(completion), references=[reference]) for completion, reference in pairs]

    def _compute(self, text: str, **references: list) -> Any:
        features = self.module.features
        first = next(iter(features[0] if isinstance(features, list) else features))  # "predictions", or "data"
        result = self.module.compute(**{first: [text]}, **references, **self.compute_kwargs)
        key = next(iter(result)) if self.key is None and len(result) == 1 else self.key
        if key not in result:
            raise KeyError(f"choose one of the metric's results with key=. {suggestion(key, result)}")
        return result[key][0] if isinstance(result[key], list) and len(result[key]) == 1 else result[key]
