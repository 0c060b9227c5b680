"""Load models and tokenizers, and remove what would make their scores random or batch-dependent."""

import copy
import json
import warnings
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
import transformers
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.activations import NewGELUActivation

from ..devices import process_device, with_defaults
from ..kinds import Fields, Record
from ..served import NO_WEIGHTS, Served
from .adapters import SavedAdapter
from .identity import is_base_of
from .kinds import Model, ModelSource, TokenizerSource
from .places import absolute, is_local, nearby

_TARGET = "target.json"
# These formats pass no gradient, so such checkpoints are dequantized.
_FOR_SERVING = {"mxfp4": transformers.Mxfp4Config} | dict.fromkeys(("fp8", "mxfp8"), transformers.FineGrainedFP8Config)
_ACCESS = ("token", "cache_dir", "local_files_only")
# These describe the machine and the user. The others, such as a revision or trust in code, are for one repository.
_SHARED = (*_ACCESS, "dtype", "torch_dtype", "quantization_config", "device_map", "max_memory", "attn_implementation")
# What each model was loaded with. A token is kept off the model, which may be pickled.
_LOADED_WITH: WeakKeyDictionary[torch.nn.Module, Record] = WeakKeyDictionary()


def load_model(
    model: ModelSource,
    init_kwargs: Fields | None = None,
    quantization_config: transformers.BitsAndBytesConfig | Fields | None = None,
    base: str | None = None,
    frozen: bool = False,
) -> Model:
    """A model or saved adapter from a name or folder.

    Args:
        model: A loaded model is returned as it is.
        init_kwargs: For `from_pretrained`. See `with_defaults`.
        quantization_config: A config, or its plain data.
        base: Where an adapter's base may be now, if it has moved.
        frozen: The checkpoint's own weights will not be trained.
    """
    if isinstance(model, Served):
        raise ValueError(NO_WEIGHTS)
    if not isinstance(model, str | Path):
        if quantization_config is not None or init_kwargs:
            raise ValueError("quantization_config and model_init_kwargs apply to a model name, not to a loaded model.")
        return model
    name, kwargs = absolute(model), dict(init_kwargs or {})
    if quantization_config is not None:
        kwargs["quantization_config"] = quantization_config
    hub = _hub_options(kwargs)
    if (saved := SavedAdapter.find(name, hub)) is not None:
        if not Path(name, "config.json").is_file():
            return _load_adapter(saved, kwargs, base, frozen or all(map(leaves_base, saved.configs.values())))
        if Path(name, _TARGET).is_file() and Path(saved.base).name != Path(name).name:
            raise ValueError(
                f"{name} holds both full weights and an adapter for {saved.base}, so two runs were saved there. "
                "Remove adapter_config.json to use the weights, or config.json to use the adapter."
            )
    config = AutoConfig.from_pretrained(name, trust_remote_code=kwargs.get("trust_remote_code", False), **hub)
    method = config.to_dict().get("quantization_config", {}).get("quant_method")
    if method in _FOR_SERVING and kwargs.get("quantization_config") is None:
        options = with_defaults(
            {**kwargs, "quantization_config": _FOR_SERVING[method](dequantize=True)}, config, frozen
        )
    else:
        options = with_defaults(kwargs, config, frozen)
    loaded = _architecture(config).from_pretrained(name, **options)
    loaded.loaded_revision = kwargs.get("revision")  # transformers keeps no record of it.
    _LOADED_WITH[loaded] = kwargs
    return loaded if options["device_map"] or is_partitioned(loaded) else loaded.to(process_device())


def _architecture(config: transformers.PretrainedConfig) -> type[transformers.PreTrainedModel]:
    """As TRL chooses it. Its own loader reads the config without the token, the cache or the subfolder."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    remote = "AutoModelForImageTextToText" in (getattr(config, "auto_map", None) or ())
    general = transformers.AutoModelForImageTextToText if remote else transformers.AutoModelForCausalLM
    return getattr(transformers, config.architectures[0], general) if config.architectures else general


def load_like(model: ModelSource, like: Model, init_kwargs: Fields | None = None) -> Model:
    """A model that will not be trained. A name is loaded with the options that `like` was, and then `init_kwargs`."""
    if not isinstance(model, str | Path):
        return load_model(model)
    name, given = like.config._name_or_path, _loaded_with(like)
    same = absolute(model) == absolute(name)
    options = {key: value for key, value in given.items() if same or key in _SHARED}
    return load_model(model, {**options, **(init_kwargs or {})}, base=name, frozen=True)


def access_of(model: Model) -> Record:
    """The token and cache that `model` was loaded with."""
    return {key: value for key, value in _loaded_with(model).items() if key in _ACCESS}


def _loaded_with(model: Model) -> Record:
    return _LOADED_WITH.get(model.get_base_model() if isinstance(model, PeftModel) else model, {})


def _hub_options(kwargs: Fields) -> Record:
    return {key: kwargs[key] for key in ("revision", "subfolder", *_ACCESS) if kwargs.get(key)}


def _load_adapter(saved: SavedAdapter, kwargs: Fields, hint: str | None, frozen: bool) -> Model:
    """On the base that it names, or on one elsewhere that has the fingerprint in its run's target."""
    file = saved.file(_TARGET)
    target = json.loads(file.read_bytes()) if file else None
    # A target made from another adapter, or with a separate reference, says nothing of this base.
    target = target if target and Path(target["base_model"]["name"]).name == Path(saved.base).name else None
    recorded = absolute(saved.base)
    places = [recorded]
    if target and not target["base_model"]["revision"]:
        places = _places(saved.base, saved.name)
    for place in _existing([hint or ""]):
        if (inner := SavedAdapter.find(place, {})) and not Path(place, "config.json").is_file():
            places.append(inner.base)
        elif target:
            places.insert(0, place)
        elif Path(place).name == Path(saved.base).name:
            places.append(place)
    places = _existing(places)

    def load(place: str) -> Model:
        revision = saved.revision if place == recorded else None
        return saved.resized(load_model(place, {**kwargs, "revision": revision, "subfolder": ""}, frozen=frozen))

    base, failure = None, None
    for place in places:
        try:
            base = load(place)
        except OSError as error:
            failure = error
            continue
        if target is None or places == [recorded] or _fits(base, target):
            break
        base = None
    if base is None and recorded in places and failure is None:
        base = load(recorded)  # The run may have started from this model with an adapter on it.
    if base is None:
        others = f" Another model is at {places[0]}." if places and failure is None else ""
        raise FileNotFoundError(
            f"{saved.name} is an adapter for {saved.base or 'a model with no name'}, which cannot be loaded.{others} "
            "If it has moved, give its new place as the base model, or in adapter_config.json."
        ) from failure
    model = saved.attach(base)
    base.loaded_adapter = saved.name, saved.hub.get("revision")
    if file := saved.file("generation_config.json"):
        base.generation_config = GenerationConfig.from_pretrained(file.parent)
    if saved.file("tokenizer_config.json"):
        base.loaded_tokenizer = saved.name, saved.hub.get("revision")
    elif file := saved.file("chat_template.jinja"):
        base.loaded_template = file.read_text("utf-8")
    return model


def _existing(names: list[str]) -> list[str]:
    """Each once, without the paths at which there is nothing."""
    return [
        name for name in dict.fromkeys(map(absolute, names)) if name and (Path(name).is_dir() or not is_local(name))
    ]


def _fits(model: Model, target: Fields) -> bool:
    make_exact(model)
    return is_base_of(model, target)


def _places(name: str, run: str | Path) -> list[str]:
    """A path that is relative was so to some other working directory, and a project may have moved as a whole."""
    if Path(name).is_absolute() and Path(name).is_dir():
        return [absolute(name)]
    return [*nearby(name, run), absolute(name)]


def load_base(
    saved: Fields,
    source: str | Path,
    hub_kwargs: Fields,
    init_kwargs: Fields | None = None,
) -> Model:
    """The base model of the saved target in `source`, with any tokens that were added to it before training."""
    record = saved["base_model"]
    if not record["name"]:
        raise ValueError("The target's base model had no name. Pass it as model=.")
    run = Path(source).parent if Path(source).is_file() else source
    adapter = SavedAdapter.find(absolute(run), _hub_options(hub_kwargs))
    places = [record["name"]] if record["revision"] else _existing(_places(record["name"], run))
    options = {key: hub_kwargs[key] for key in _ACCESS if key in hub_kwargs}
    options |= {"revision": record["revision"], "quantization_config": record["quantization"], **(init_kwargs or {})}
    for place in places:
        try:
            model = load_model(place, options, frozen=True)
        except OSError as error:
            raise FileNotFoundError(f"{error}\nIf the target's base model has moved, pass it as model=.") from error
        model = adapter.resized(model) if adapter else model
        if place == places[-1] or _fits(model, saved):
            return model
    raise FileNotFoundError(f"The target's base model is no longer at {record['name']}. Pass its new place as model=.")


def load_tokenizer(tokenizer: TokenizerSource, model: Model) -> transformers.PreTrainedTokenizerBase:
    """None means the one that was saved with the model: with its adapter if there is one, or else with its base."""
    options = access_of(model)
    if tokenizer is None:
        if _loaded_with(model).get("trust_remote_code"):
            options["trust_remote_code"] = True
        own = model.config._name_or_path, getattr(model, "loaded_revision", None)
        name, revision = getattr(model, "loaded_tokenizer", own)
        if not name:
            raise ValueError("The model has no name to load a tokenizer from. Pass the tokenizer too.")
        loaded = AutoTokenizer.from_pretrained(name, revision=revision, **options)
        loaded.chat_template = getattr(model, "loaded_template", loaded.chat_template)
        return loaded
    if isinstance(tokenizer, str | Path):
        return AutoTokenizer.from_pretrained(tokenizer, **options)
    inner = getattr(tokenizer, "tokenizer", tokenizer)
    if inner is not tokenizer and getattr(tokenizer, "chat_template", None):  # A processor keeps its own.
        inner = copy.copy(inner)
        inner.chat_template = tokenizer.chat_template
    return inner


def leaves_base(adapter: PeftConfig | None) -> bool:
    """Whether there is an adapter, and it trains none of its base's weights, nor copies of them in their precision."""
    copies = any(getattr(adapter, name, None) for name in ("modules_to_save", "trainable_token_indices"))
    return adapter is not None and not copies and getattr(adapter, "bias", "none") == "none"


def add_adapter(model: Model, peft_config: PeftConfig) -> Model:
    if isinstance(model, PeftModel):
        raise ValueError(
            "The model already has an adapter. Drop peft_config to go on tuning it, or call merge_and_unload() first."
        )
    if model.config.is_encoder_decoder and peft_config.task_type == "CAUSAL_LM":
        peft_config.task_type = "SEQ_2_SEQ_LM"  # TRL's command-line default is wrong for these models.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out is set to")  # PEFT sets it rightly for each layer itself.
        return get_peft_model(model, peft_config)


def is_partitioned(model: Model) -> bool:
    """Whether DeepSpeed ZeRO-3 has spread the weights over the processes."""
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def make_exact(model: Model) -> None:
    """Make a sequence's score depend on the weights and the sequence alone. No config is changed."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
            raise ValueError(
                f"{type(config).__name__} adds or gates tokens, so its log-probabilities cannot be scored exactly. "
                "Use an adapter that changes weights, such as plain LoRA."
            )
    for module in list(model.modules()):
        # Checkpointed layers must be in training mode, where T5 and BART apply dropout without a module.
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or name.endswith(("layerdrop", "jitter_noise"))):
                setattr(module, name, 0.0)
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # bitsandbytes would repack 4-bit weights into a layout that gives wrong gradients.
            module.support_avx512bf16_for_cpu = False
            if getattr(module.weight.quant_state, "packing_format_for_cpu", False):
                raise ValueError("This 4-bit model has run on the CPU, which repacked its weights. Load it afresh.")
        if hasattr(getattr(module, "state", None), "threshold"):
            # 8-bit outlier columns are chosen over the whole batch, which ties a score to its neighbours.
            module.state.threshold = 0.0
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:
                setattr(module, name, torch.nn.GELU("tanh"))  # The same function in one kernel.
    model.eval()
