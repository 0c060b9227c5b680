"""Names for models and tokenizers, as users may give them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from ..kinds import ScorerSpec
from ..served import Served

Model: TypeAlias = PreTrainedModel | PeftModel
ModelSource: TypeAlias = str | Path | Model | Served
TokenizerSource: TypeAlias = str | Path | PreTrainedTokenizerBase | ProcessorMixin | None
# Scorers, reward models or their names, alone, in a list or by name.
Rewards: TypeAlias = ScorerSpec | ModelSource | Sequence[ScorerSpec | ModelSource] | Mapping[str, ScorerSpec] | None
