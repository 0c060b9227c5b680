"""Load a sequence classifier, whole or saved as an adapter, and refuse one with weights that nobody trained."""

import re

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedModel
from transformers.utils import cached_file, find_adapter_config_file

_WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer|\.token_adapter")


def load_classifier(name: str) -> PreTrainedModel | PeftModel:
    model, missing = _with_adapter(name) if find_adapter_config_file(name) else _whole(name)
    if missing:
        raise ValueError(f"{name!r} is not a trained classifier: it lacks {sorted(missing)}, so scores would be noise.")
    return model


def tokenizer_source(name: str | None, model: PreTrainedModel | PeftModel) -> str:
    """An adapter's own tokenizer wins over its base's."""
    source = name if name and _has(name, "tokenizer_config.json") else model.config._name_or_path
    if not source:
        raise ValueError("The classifier or reward model has no name to load a tokenizer from. Pass its tokenizer too.")
    return source


def _has(name: str, file: str) -> bool:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False) is not None


def _whole(name: str, **settings: object) -> tuple[PreTrainedModel, set[str]]:
    model, loading = AutoModelForSequenceClassification.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, **settings
    )
    return model, {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}


def _with_adapter(name: str) -> tuple[PeftModel, set[str]]:
    """The base is often a language model. Only the adapter's weights then tell how many outputs and tokens it has."""
    adapter = PeftConfig.from_pretrained(name)
    base, revision = adapter.base_model_name_or_path, adapter.revision
    if not base:
        raise ValueError(f"The adapter {name!r} does not name its base model. Load it yourself, and pass the model.")
    if adapter.is_prompt_learning:
        raise ValueError(f"{name!r} is a {type(adapter).__name__} adapter. Load it yourself, and pass the model.")
    weights = load_peft_weights(name, device="cpu")
    shapes = {_WRAPPERS.sub("", key): tensor.shape for key, tensor in weights.items()}
    own_config = _has(name, "config.json")
    config = AutoConfig.from_pretrained(name) if own_config else AutoConfig.from_pretrained(base, revision=revision)
    with torch.device("meta"):
        outline = AutoModelForSequenceClassification.from_config(config)
    paths = {module: path for path, module in outline.named_modules()}
    *_, head = (module for module in paths if isinstance(module, torch.nn.Linear))
    outputs = shapes.get(f"{paths[head]}.weight", head.weight.shape)[0]
    if outputs != config.num_labels:
        config.num_labels = outputs
    model, missing = _whole(base, config=config, revision=revision, ignore_mismatched_sizes=True)
    table = shapes.get(f"{paths[outline.get_input_embeddings()]}.weight")
    if table is not None:
        model.resize_token_embeddings(table[0], mean_resizing=False)
    if missing := missing - shapes.keys():
        return model, missing
    return PeftModel.from_pretrained(model, name), set()
