"""A reward model that reads the policy's own token ids."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .base import Scorer
from .models import embedding_rows, run_by_length

_AS_TEXT = "Pass it in reward_funcs, or as scorers.Classifier(model, label=...), to have it read text."


class TokenReward(Scorer):
    """The `score` head at the last token before the completion's first pad, with the prompt in front.

    As in PPO, the model is any module with a callable `score`, and a trunk named by `base_model_prefix` that returns
    `hidden_states`. Nothing is retokenised, so it must share the policy's vocabulary.
    """

    def __init__(self, model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"reward_model is a torch module, not {model!r}. Pass a function or a name in reward_funcs."
            )
        base: Any = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
        self.model, self.pad_id = model, tokenizer.pad_token_id
        self.trunk: Any = getattr(base, getattr(base, "base_model_prefix", ""), None)
        self.head: Any = getattr(base, "score", None)
        if not callable(self.head) or getattr(self.head, "out_features", 1) != 1:
            raise ValueError(
                "reward_model reads the policy's token ids through a one-output `score` head, which this "
                f"{type(base).__name__} lacks. {_AS_TEXT}"
            )
        if not callable(self.trunk):
            raise ValueError(
                "reward_model needs a `base_model_prefix` that names its trunk, which this "
                f"{type(base).__name__} lacks. {_AS_TEXT}"
            )
        self.window = None
        if isinstance(self.trunk, PreTrainedModel):
            self.window, size = getattr(self.trunk.config, "max_position_embeddings", None), embedding_rows(self.trunk)
            if tokenizer.vocab_size > size + 1:
                raise ValueError(
                    f"reward_model has {size} embeddings, but the policy's tokenizer has {tokenizer.vocab_size} "
                    f"tokens. {_AS_TEXT}"
                )

    def __call__(self, prompts: Any = None, completions: Any = (), completion_ids: Any = None, **columns: Any) -> Any:
        rows = []
        for prompt, ids in zip(columns["prompt_ids"], completion_ids, strict=True):
            end = ids.index(self.pad_id) if self.pad_id in ids else len(ids)
            rows.append([token for token in prompt if token != self.pad_id] + ids[:end] or list(prompt))
        if self.window and (longest := max(map(len, rows))) > self.window:
            raise ValueError(f"the reward model reads {self.window} tokens, but prompt and completion have {longest}")
        return run_by_length(rows, self._run, 0).tolist()

    def _run(self, ids: Tensor, mask: Tensor) -> Tensor:
        """The call that PPO made."""
        model = self.model.eval()
        device = next(chain(model.parameters(), model.buffers(), [ids])).device
        ids, mask = ids.to(device), mask.to(device)
        output = self.trunk(
            input_ids=ids,
            attention_mask=mask.bool(),
            position_ids=(mask.cumsum(1) - 1),
            return_dict=True,
            output_hidden_states=True,
            use_cache=False,
        )
        scores = self.head(output.hidden_states[-1])
        if scores.shape not in (ids.shape, (*ids.shape, 1)):
            raise ValueError(f"`score` must give one number per token, {tuple(ids.shape)}, not {tuple(scores.shape)}")
        return scores.reshape(ids.shape).cpu()[torch.arange(len(ids)), mask.sum(1).cpu() - 1]
