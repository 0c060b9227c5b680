"""Scorers that run a sequence-classification model."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from transformers import AutoTokenizer, BitsAndBytesConfig

from ..devices import any_shape, is_movable, process_device
from ..kinds import Fields
from .base import Scorer, prompt_texts, suggestion
from .calling import text_of
from .loading import load_classifier, tokenizer_source
from .templates import rendered, whole_chat

_TOKENS_PER_BATCH = 4096
_POLICY_ONLY = ("chat_template", "add_generation_prompt", "continue_final_message")
# These change the scores, so a saved target keeps them. It keeps no token or device.
_SAVED_OPTIONS = ("revision", "dtype", "quantization_config")
_UNPLACED: WeakSet[torch.nn.Module] = WeakSet()


def unplaced_bytes() -> int:
    """The weights of the scorers that will go to this process's device when they are first called."""
    return sum(weight.nbytes for network in _UNPLACED for weight in network.parameters() if weight.is_cpu)


def embedding_rows(model: Any) -> int:
    """The size of the input table, however an adapter wraps it."""
    layers = model.get_input_embeddings().modules()
    return next(vars(layer)["num_embeddings"] for layer in layers if "num_embeddings" in vars(layer))


@any_shape()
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


class ModelScorer(Scorer):
    """Reads text with its own tokenizer. Text that overflows its window loses its start, with a warning."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        revision: str | None,
        dtype: torch.dtype | str | None,
        quantization_config: BitsAndBytesConfig | Fields | None,
        device: torch.device | str | None,
        token: str | None,
    ) -> None:
        model, tokenizer = _named(model), _named(tokenizer)
        self.model, self.tokenizer, self._device = model, tokenizer, device
        bits: BitsAndBytesConfig | None = quantization_config
        if isinstance(quantization_config, Mapping):  # Perhaps from a saved target, so it may name no other method.
            bits = BitsAndBytesConfig.from_dict(dict(quantization_config))
        self.revision = revision
        self.dtype = dtype and str(dtype).removeprefix("torch.")
        self.quantization_config = None if bits is None else bits.to_dict()
        hub = {"revision": revision, "token": token}
        if isinstance(model, str):
            options = {"dtype": self.dtype, "quantization_config": bits, "device_map": device}
            self._network = self._load(model, hub, options)
        elif given := [name for name in _SAVED_OPTIONS if getattr(self, name)]:
            raise ValueError(f"{given[0]} applies to a model name, not to a loaded model.")
        else:
            self._network = model
        self._placed = False
        if device is None:
            _UNPLACED.add(self._network)
        if tokenizer is None:
            tokenizer = tokenizer_source(model if isinstance(model, str) else None, self._network, hub)
        if isinstance(tokenizer, str):
            tokenizer = AutoTokenizer.from_pretrained(
                tokenizer, token=token, revision=revision if tokenizer == model else None
            )
        self._tokenizer = tokenizer
        config = self._network.config
        self._window = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 10**9)

    _load = staticmethod(load_classifier)

    def to_dict(self) -> dict[str, Any] | None:
        if not (self.kind and isinstance(self.model, str) and isinstance(self.tokenizer, str | None)):
            return None
        unsaved = {"device", "token", *(name for name in _SAVED_OPTIONS if getattr(self, name) is None)}
        names = [name for name in inspect.signature(type(self)).parameters if name not in unsaved]
        return {"type": self.kind, **{name: getattr(self, name) for name in names}}

    def _place(self) -> None:
        """Not at construction: a trainer's config must be the first to choose this process's device."""
        network = self._network
        if is_movable(network) and (self._device is not None or network.device.type == "cpu"):
            network.to(self._device or process_device())
            if network.device.type == "cpu" and isinstance(self.model, str) and self.dtype is None:
                network.float()
        self._placed = True
        _UNPLACED.discard(network)

    def _logits(self, texts: list[str], columns: Fields, add_special_tokens: bool = True) -> Tensor:
        if not self._placed:
            self._place()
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


class Classifier(ModelScorer):
    """A text classifier's likeliest label. Or the probability of one label, or whether that reaches a threshold.

    Args:
        model: A name, a folder or a sequence-classification model.
        label: The label's name, in any letter case. None makes this a label feature.
        threshold: If given, return whether the probability is at least this.
        with_prompt: Classify the prompt followed by the completion.
        logit: Return the label's raw logit, as PPO's sentiment examples do.
        tokenizer: The classifier's tokenizer, if it is not stored with the model.
        revision: Of the model's repository.
        dtype: None means float32, or on a GPU the checkpoint's own.
        quantization_config: A `BitsAndBytesConfig`, or its plain data.
        device: None means this process's, unless the model is already on a GPU.
        token: For the Hub. It is never saved.
    """

    kind = "classifier"

    def __init__(
        self,
        model: Any,
        label: str | None = None,
        threshold: float | None = None,
        with_prompt: bool = False,
        logit: bool = False,
        tokenizer: Any = None,
        *,
        revision: str | None = None,
        dtype: torch.dtype | str | None = None,
        quantization_config: BitsAndBytesConfig | Fields | None = None,
        device: torch.device | str | None = None,
        token: str | None = None,
    ) -> None:
        super().__init__(model, tokenizer, revision, dtype, quantization_config, device, token)
        self.label, self.threshold, self.with_prompt, self.logit = label, threshold, with_prompt, logit
        names = self._network.config.id2label
        self.labels = [names[index] for index in sorted(names, key=int)] if label is None else None
        if self.labels is not None:
            if threshold is not None or logit or len(names) < 2:
                raise ValueError(f"A threshold, a logit or a lone output needs a label. Choose one of {self.labels}.")
            return
        labels = {name.casefold(): int(index) for index, name in self._network.config.id2label.items()}
        if str(label).casefold() not in labels:
            raise ValueError(f"The classifier has no label {label!r}. {suggestion(str(label).casefold(), labels)}")
        if threshold is not None and not logit and not 0 < threshold < 1:
            raise ValueError(f"threshold={threshold} must lie strictly between 0 and 1: it applies to a probability.")
        self._index = labels[str(label).casefold()]

    def __call__(self, prompts: Any = None, completions: Any = (), completion_ids: Any = None, **columns: Any) -> Any:
        values = self._read(prompts, completions, columns)
        if self.labels is not None:
            return [self.labels[index] for index in values.argmax(1).tolist()]
        if not self.logit:
            values = values.sigmoid() if self._independent else values.softmax(-1)
        values = values[:, self._index]
        return (values if self.threshold is None else values >= self.threshold).tolist()

    def log_odds(self, labels: Sequence[str], /, prompts: Any, completions: Any, **columns: Any) -> Any:
        """An array, `(samples, labels)`, before any threshold. With no `labels`, it is for the scorer's own."""
        values = self._read(prompts, completions, columns)
        if not (self.logit or self._independent):
            values = values.softmax(-1).logit(1e-12)
        known = self.labels or []
        return values[:, [known.index(label) for label in labels] or [self._index]].numpy()

    @property
    def _independent(self) -> bool:
        config = self._network.config
        return config.num_labels == 1 or config.problem_type == "multi_label_classification"

    def _read(self, prompts: Any, completions: Any, columns: Fields) -> Tensor:
        texts = _joined(prompts, completions, columns) if self.with_prompt else list(map(text_of, completions))
        return self._logits(texts, columns)


class RewardModel(ModelScorer):
    """A one-output model's score of the prompt and completion, as in TRL's `reward_funcs`. Loads as `Classifier`."""

    kind = "reward_model"

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        revision: str | None = None,
        dtype: torch.dtype | str | None = None,
        quantization_config: BitsAndBytesConfig | Fields | None = None,
        device: torch.device | str | None = None,
        token: str | None = None,
    ) -> None:
        super().__init__(model, tokenizer, revision, dtype, quantization_config, device, token)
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


def _joined(prompts: list, completions: list, columns: Fields) -> list[str]:
    rows = zip(prompts, prompt_texts(prompts, columns), completions, strict=True)
    return [start + rest if isinstance(prompt, str) else text_of(prompt + rest) for prompt, start, rest in rows]
