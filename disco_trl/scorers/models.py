"""Scorers that run a sequence-classification model."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor
from transformers import AutoTokenizer

from .base import Scorer, prompt_texts, suggestion
from .calling import text_of
from .loading import load_classifier, tokenizer_source
from .templates import rendered, whole_chat

_TOKENS_PER_BATCH = 4096
_POLICY_ONLY = ("chat_template", "add_generation_prompt", "continue_final_message")


def process_device() -> torch.device:
    """This process's device. Creating Accelerate's state here would fix it before a trainer's config can."""
    if PartialState._shared_state:
        return PartialState().device
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def is_movable(model: torch.nn.Module) -> bool:
    """Quantized models, and those with a device map, must stay where they were loaded."""
    return not (getattr(model, "is_quantized", False) or getattr(model, "hf_device_map", None))


def embedding_rows(model: Any) -> int:
    """The size of the input table, however an adapter wraps it."""
    layers = model.get_input_embeddings().modules()
    return next(vars(layer)["num_embeddings"] for layer in layers if "num_embeddings" in vars(layer))


def run_by_length(rows: Sequence[Sequence[int]], run: Callable[[Tensor, Tensor], Tensor], pad_id: int) -> Tensor:
    """Call `run(ids, mask)` on right-padded batches of similar length, scoring identical rows once."""
    distinct = sorted(set(map(tuple, rows)), key=lambda row: (-len(row), row))
    results: dict[tuple[int, ...], Tensor] = {}
    while distinct:
        width = len(distinct[0])
        batch = [row for row in distinct[: max(1, _TOKENS_PER_BATCH // width)] if len(row) + 4 >= 0.85 * width]
        ids = torch.tensor([[*row, *[pad_id] * (width - len(row))] for row in batch])
        mask = torch.arange(width) < torch.tensor([len(row) for row in batch])[:, None]
        with torch.no_grad():
            results.update(zip(batch, run(ids, mask.long()).double().cpu(), strict=True))
        distinct = distinct[len(batch) :]
    return torch.stack([results[tuple(row)] for row in rows])


def _named(source: Any) -> Any:
    """A folder by its real path, so that a saved target opens from any working directory."""
    if not isinstance(source, str | Path):
        return source
    return str(Path(source).resolve() if source and Path(source).is_dir() else source)


class _SequenceModel(Scorer):
    """Reads text with its own tokenizer. Text that overflows its window loses its start, with a warning."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        model, tokenizer = _named(model), _named(tokenizer)
        self.model, self.tokenizer = model, tokenizer
        self._network = load_classifier(model) if isinstance(model, str) else model
        self._placed = False
        if tokenizer is None:
            tokenizer = tokenizer_source(model if isinstance(model, str) else None, self._network)
        self._tokenizer = AutoTokenizer.from_pretrained(tokenizer) if isinstance(tokenizer, str) else tokenizer
        config = self._network.config
        self._window = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 10**9)

    def to_dict(self) -> dict[str, Any] | None:
        return super().to_dict() if isinstance(self.model, str) and isinstance(self.tokenizer, str | None) else None

    def _logits(self, texts: list[str], columns: Mapping[str, Any], add_special_tokens: bool = True) -> Tensor:
        if not self._placed:
            # Not at construction: a trainer's config must be the first to choose this process's device.
            if self._network.device.type == "cpu" and is_movable(self._network):
                self._network.to(process_device())
            self._placed = True
        network, tokenizer = self._network.eval(), self._tokenizer
        side, tokenizer.truncation_side = tokenizer.truncation_side, "left"
        try:
            rows = tokenizer(texts, add_special_tokens=add_special_tokens, truncation=True, max_length=self._window)
        finally:
            tokenizer.truncation_side = side
        if any(len(row) == self._window for row in rows.input_ids):
            warnings.warn(f"{self.__name__} reads {self._window} tokens; longer texts lose their start.", stacklevel=2)

        def run(ids: Tensor, mask: Tensor) -> Tensor:
            return network(input_ids=ids.to(network.device), attention_mask=mask.to(network.device)).logits

        # Decoder classifiers find the last token by the pad id in their config, and without one they cannot batch.
        pad_id = network.config.get_text_config().pad_token_id
        ids = [row or [tokenizer.eos_token_id or 0] for row in rows.input_ids]
        if "reads_as_format_1" not in columns:
            # Text that was templated by hand already holds the BOS that the tokenizer adds.
            ids = [row[1:] if row[:2] == [tokenizer.bos_token_id] * 2 else row for row in ids]
        if pad_id is None:
            return torch.cat([run_by_length([row], run, 0) for row in ids])
        return run_by_length(ids, run, pad_id)


class Classifier(_SequenceModel):
    """The probability that a text classifier gives one label, or whether it reaches a threshold.

    Args:
        model: A name, a folder or a sequence-classification model.
        label: The label's name, in any letter case.
        threshold: If given, return whether the probability is at least this.
        with_prompt: Classify the prompt followed by the completion.
        logit: Return the label's raw logit, as PPO's sentiment examples do.
        tokenizer: The classifier's tokenizer, if it is not stored with the model.
    """

    kind = "classifier"

    def __init__(
        self,
        model: Any,
        label: str,
        threshold: float | None = None,
        with_prompt: bool = False,
        logit: bool = False,
        tokenizer: Any = None,
    ) -> None:
        super().__init__(model, tokenizer)
        self.label, self.threshold, self.with_prompt, self.logit = label, threshold, with_prompt, logit
        labels = {name.casefold(): int(index) for index, name in self._network.config.id2label.items()}
        if str(label).casefold() not in labels:
            raise ValueError(f"The classifier has no label {label!r}. {suggestion(str(label).casefold(), labels)}")
        if threshold is not None and not logit and not 0 < threshold < 1:
            raise ValueError(f"threshold={threshold} must lie strictly between 0 and 1: it applies to a probability.")
        self._index = labels[str(label).casefold()]

    def __call__(self, prompts: Any = None, completions: Any = (), completion_ids: Any = None, **columns: Any) -> Any:
        texts = _joined(prompts, completions, columns) if self.with_prompt else list(map(text_of, completions))
        values = self._logits(texts, columns)
        if not self.logit:
            independent = values.shape[1] == 1 or self._network.config.problem_type == "multi_label_classification"
            values = values.sigmoid() if independent else values.softmax(-1)
        values = values[:, self._index]
        return (values if self.threshold is None else values >= self.threshold).tolist()


class RewardModel(_SequenceModel):
    """A one-output model's score of the prompt and completion, as in TRL's `reward_funcs`."""

    kind = "reward_model"

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        super().__init__(model, tokenizer)
        if self._network.config.num_labels != 1:
            raise ValueError(
                f"A reward model has one output, but this one has {list(self._network.config.id2label.values())}. "
                "Choose one with scorers.Classifier(model, label=...)."
            )

    def __call__(self, prompts: Any = None, completions: Any = (), completion_ids: Any = None, **columns: Any) -> Any:
        texts, tokenizer = _joined(prompts, completions, columns), self._tokenizer
        chats = [i for i, prompt in enumerate(prompts) if tokenizer.chat_template and not isinstance(prompt, str)]
        for i in chats:
            given = columns["prompt_template_kwargs"][i] if "prompt_template_kwargs" in columns else {}
            options = {name: value for name, value in given.items() if name not in _POLICY_ONLY}
            chat, as_given = prompts[i] + completions[i], "reads_as_format_1" in columns
            texts[i] = rendered(tokenizer, chat, {}) if as_given else whole_chat(tokenizer, chat, options)[0]
        scores = torch.zeros(len(texts), dtype=torch.float64)
        for rows, templated in ((chats, True), (sorted(set(range(len(texts))) - set(chats)), False)):
            if rows:
                scores[rows] = self._logits([texts[i] for i in rows], columns, add_special_tokens=not templated)[:, 0]
        return scores.tolist()


def _joined(prompts: list, completions: list, columns: Mapping[str, Any]) -> list[str]:
    rows = zip(prompts, prompt_texts(prompts, columns), completions, strict=True)
    return [start + rest if isinstance(prompt, str) else text_of(prompt + rest) for prompt, start, rest in rows]
