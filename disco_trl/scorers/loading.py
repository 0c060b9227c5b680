"""Load a sequence classifier, whole or saved as an adapter, and refuse one with weights that nobody trained."""

import re

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import AutoConfig, AutoModelForSequenceClassification, PretrainedConfig, PreTrainedModel
from transformers.utils import cached_file, find_adapter_config_file

from ..devices import with_defaults
from ..kinds import Fields

_WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer|\.token_adapter")


def load_classifier(name: str, hub: Fields, options: Fields) -> PreTrainedModel | PeftModel:
    """`hub` holds the `revision` and `token`, and `options` any other keywords of `from_pretrained`."""
    if find_adapter_config_file(name, **hub):
        model, missing = _with_adapter(name, hub, options)
    else:
        model, missing = _whole(name, AutoConfig.from_pretrained(name, **hub), {**hub, **options})
    if missing:
        raise ValueError(f"{name!r} is not a trained classifier: it lacks {sorted(missing)}, so scores would be noise.")
    return model


def tokenizer_source(name: str | None, model: PreTrainedModel | PeftModel, hub: Fields) -> str:
    """An adapter's own tokenizer wins over its base's."""
    source = name if name and _has(name, "tokenizer_config.json", hub) else model.config._name_or_path
    if not source:
        raise ValueError("The classifier or reward model has no name to load a tokenizer from. Pass its tokenizer too.")
    return source


def _has(name: str, file: str, hub: Fields) -> bool:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub) is not None


def _whole(name: str, config: PretrainedConfig, options: Fields) -> tuple[PreTrainedModel, set[str]]:
    model, loading = AutoModelForSequenceClassification.from_pretrained(
        name, config=config, output_loading_info=True, **with_defaults(options, config, frozen=True)
    )
    return model, {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}


def _with_adapter(name: str, hub: Fields, options: Fields) -> tuple[PeftModel, set[str]]:
    """The base is often a language model. Only the adapter's weights then tell how many outputs and tokens it has."""
    adapter = PeftConfig.from_pretrained(name, **hub)
    base, base_hub = adapter.base_model_name_or_path, {**hub, "revision": adapter.revision}
    if not base:
        raise ValueError(f"The adapter {name!r} does not name its base model. Load it yourself, and pass the model.")
    if adapter.is_prompt_learning:
        raise ValueError(f"{name!r} is a {type(adapter).__name__} adapter. Load it yourself, and pass the model.")
    weights = load_peft_weights(name, device="cpu", **hub)
    shapes = {_WRAPPERS.sub("", key): tensor.shape for key, tensor in weights.items()}
    own_config = _has(name, "config.json", hub)
    config = AutoConfig.from_pretrained(name, **hub) if own_config else AutoConfig.from_pretrained(base, **base_hub)
    with torch.device("meta"):
        outline = AutoModelForSequenceClassification.from_config(config)
    paths = {module: path for path, module in outline.named_modules()}
    *_, head = (module for module in paths if isinstance(module, torch.nn.Linear))
    outputs = shapes.get(f"{paths[head]}.weight", head.weight.shape)[0]
    if outputs != config.num_labels:
        config.num_labels = outputs
    model, missing = _whole(base, config, {**base_hub, **options, "ignore_mismatched_sizes": True})
    table = shapes.get(f"{paths[outline.get_input_embeddings()]}.weight")
    if table is not None:
        model.resize_token_embeddings(table[0], mean_resizing=False)
    if missing := missing - shapes.keys():
        return model, missing
    return PeftModel.from_pretrained(model, name, torch_device="cpu", **hub), set()
