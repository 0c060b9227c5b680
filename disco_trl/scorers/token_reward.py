"""A reward model that reads the policy's own token ids."""

from typing import Any

import torch
from torch import Tensor

from .base import Scorer
from .models import run_by_length


class TokenReward(Scorer):
    """The `score` head at the last token before the completion's first pad, with the prompt in front.

    Nothing is retokenised, so the model must share the policy's vocabulary.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        if not hasattr(model, "score") or model.config.num_labels != 1:
            raise ValueError(
                f"reward_model reads the policy's token ids through a one-output `score` head, which this "
                f"{type(model).__name__} lacks. Pass it in reward_funcs, or as scorers.Classifier(model, label=...), "
                "to have it read text with its own tokenizer."
            )
        self.model, self.pad_id = model, tokenizer.pad_token_id
        self.size = model.get_input_embeddings().num_embeddings
        if tokenizer.vocab_size > self.size + 1:
            raise ValueError(
                f"reward_model has {self.size} embeddings, but the policy's tokenizer has {tokenizer.vocab_size} "
                "tokens. Pass it in reward_funcs to have it read text with its own tokenizer."
            )

    def __call__(self, prompts: Any = None, completions: Any = (), completion_ids: Any = None, **columns: Any) -> Any:
        rows = []
        for prompt, ids in zip(columns["prompt_ids"], completion_ids, strict=True):
            end = ids.index(self.pad_id) if self.pad_id in ids else len(ids)
            rows.append([token for token in prompt if token != self.pad_id] + ids[:end] or list(prompt))
        window = getattr(self.model.config, "max_position_embeddings", None)
        if window and (longest := max(map(len, rows))) > window:
            raise ValueError(f"the reward model reads {window} tokens, but prompt and completion have {longest}")
        return run_by_length(rows, self._run, 0).tolist()

    def _run(self, ids: Tensor, mask: Tensor) -> Tensor:
        model = self.model.eval()
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}
        states = base.base_model(**inputs, use_cache=False).last_hidden_state
        return model.score(states[torch.arange(len(ids)), mask.sum(1) - 1])[:, 0]
