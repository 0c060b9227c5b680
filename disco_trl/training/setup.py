"""Build the policy and its target from the trainer's arguments."""

from typing import Any

import torch
from transformers import set_seed

from ..lm.checks import Precision, choose_shortcuts
from ..lm.identity import identify
from ..lm.loading import add_adapter, load_model, load_tokenizer
from ..lm.model import LanguageModel
from ..target.proposal import sibling
from .config import GDCConfig
from .sharding import whole


def load_policy(args: GDCConfig, model: Any, tokenizer: Any, peft_config: Any, quantization: Any) -> tuple[Any, Any]:
    if model is None:
        raise ValueError("Pass a model: a name, a folder or a loaded model.")
    set_seed(args.seed)  # Adapters start at random, and a resumed run must rebuild the same reference.
    model = load_model(model, args.model_init_kwargs, quantization)  # type: ignore[arg-type]
    tokenizer = load_tokenizer(tokenizer, model)
    if peft_config is not None:
        model = add_adapter(model, peft_config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("The model has no trainable weights. Load an adapter with is_trainable=True, or add one.")
    if any(parameter.dtype == torch.float16 for parameter in trained):
        # transformers loads a checkpoint in its own dtype, and Adam's small second moments vanish in float16.
        if hasattr(model, "peft_config"):
            for parameter in trained:
                parameter.data = parameter.data.float()
        else:
            model.float()
    return model, tokenizer


def precision_of(args: GDCConfig) -> Precision:
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision)
    return half or ("auto" if args.auto_precision else None)


def policy_and_reference(
    model: Any, ref_model: Any, tokenizer: Any, precision: Precision, sharded: bool, **settings: Any
) -> tuple[LanguageModel, LanguageModel]:
    """Without `ref_model`, the reference is the policy as it is now, at the cost of a copy of its trainable weights."""
    if ref_model is model:
        raise ValueError("ref_model is the model itself, so it would move with it. Pass None, or a separate copy.")
    policy = LanguageModel(model, tokenizer, **settings)
    with whole(model):
        choose_shortcuts(policy, precision, sharded)
        if ref_model is None:
            reference = policy.frozen()
            identify(reference)
            return policy, reference
    ref_model = load_model(ref_model)
    trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    if any(id(parameter) in trained for parameter in ref_model.parameters()):
        raise ValueError("ref_model shares trainable weights with the model, so it would move with it. Pass None.")
    if not getattr(ref_model, "is_quantized", False):
        ref_model.to(policy.network.device)
    with whole(ref_model):
        reference = sibling(ref_model, policy, precision=policy.shortcuts.autocast, sharded=sharded)
        identify(reference)
    return policy, reference
