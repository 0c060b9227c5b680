"""Names for models and tokenizers, as users may give them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from ..kinds import ScorerSpec
from ..served import Served

type Model = PreTrainedModel | PeftModel
type ModelSource = str | Path | Model | Served
type TokenizerSource = str | Path | PreTrainedTokenizerBase | ProcessorMixin | None
# Scorers, reward models or their names, alone, in a list or by name.
type Rewards = ScorerSpec | ModelSource | Sequence[ScorerSpec | ModelSource] | Mapping[str, ScorerSpec] | None
