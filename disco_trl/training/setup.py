"""Build the policy and its target from the trainer's arguments."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from peft import PeftConfig, PeftMixedModel, XLoraConfig
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, set_seed

from ..devices import is_movable
from ..ebm.declaration import named_rewards
from ..ebm.listing import listed_feature
from ..ebm.proposal import sibling
from ..ebm.target import Target
from ..lm.checks import Precision, check_adapters, choose_shortcuts
from ..lm.identity import identify
from ..lm.kinds import Model, ModelSource, TokenizerSource
from ..lm.loading import access_of, add_adapter, leaves_base, load_like, load_model, load_tokenizer
from ..lm.model import LanguageModel
from ..lm.weights import OtherAdapter
from ..lm.world import World
from ..maths.divergences import Divergence
from ..scorers.token_reward import TokenReward
from .config import GDCConfig
from .sharding import is_sharded, whole

# Of the trainable weights: their gradients, and Adam's two moments.
TRAINED_COPIES = 3


def with_aliases(**aliases: str) -> Callable[[Callable], Any]:
    """Accept other names for a constructor's arguments."""

    def decorate(constructor: Callable) -> Callable:
        @functools.wraps(constructor)
        def renamed(*args: Any, **kwargs: Any) -> None:
            if "dataset" in kwargs:
                raise TypeError("Pass prompts as train_dataset. Loop-style scripts import from disco_trl.ppo_loop.")
            for alias in aliases.keys() & kwargs.keys():
                if aliases[alias] in kwargs:
                    raise TypeError(f"{alias} and {aliases[alias]} are one argument. Give only one.")
            constructor(*args, **{aliases.get(name, name): value for name, value in kwargs.items()})

        return renamed

    return decorate


def load_policy(
    args: GDCConfig,
    model: ModelSource | None,
    tokenizer: TokenizerSource,
    peft_config: PeftConfig | None,
    quantization: BitsAndBytesConfig | None,
) -> tuple[Model, PreTrainedTokenizerBase]:
    if model is None:
        raise ValueError("Pass a model: a name, a folder or a loaded model.")
    if hasattr(model, "v_head"):
        raise TypeError("Value-head models belong to loop-style scripts, which import from disco_trl.ppo_loop.")
    set_seed(args.seed)  # Adapters start at random, and a resumed run must rebuild the same reference.
    options: Any = args.model_init_kwargs or {}
    in_float32 = not (args.auto_precision or args.bf16 or args.fp16)
    if in_float32 and isinstance(model, str | Path) and not options.keys() & {"dtype", "torch_dtype"}:
        options = {**options, "dtype": torch.float32}
    policy = load_model(model, options, quantization, frozen=leaves_base(peft_config))
    policy = getattr(policy, "_orig_mod", policy)  # `torch.compile`'s wrapper would rename every saved weight.
    tokenizer = load_tokenizer(tokenizer, policy)
    if peft_config is not None:
        policy = add_adapter(policy, peft_config)
    for name in filter(None, (args.model_adapter_name, args.ref_adapter_name)):
        if name not in getattr(policy, "peft_config", {}):
            raise ValueError(f"The model has no adapter {name!r}. It has {list(getattr(policy, 'peft_config', {}))}.")
    if args.model_adapter_name:
        policy.set_adapter(args.model_adapter_name)
    make_trainable(policy)
    return policy, tokenizer


def make_trainable(model: Model) -> None:
    if isinstance(model, PeftMixedModel):
        raise ValueError("PEFT cannot save a PeftMixedModel, so training it would be lost. Use one kind of adapter.")
    if any(isinstance(config, XLoraConfig) for config in getattr(model, "peft_config", {}).values()):
        raise ValueError("A saved X-LoRA model does not load as the one that was trained. Use another adapter.")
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


def precision_of(mixed_precision: str, automatic: bool = True) -> Precision:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(mixed_precision) or ("auto" if automatic else None)


def world_of(accelerator: Accelerator, models: Callable[[], list]) -> World:
    """`models` gives the models to gather, as they are wrapped at the time."""
    world = World(accelerator.process_index, accelerator.num_processes)
    return replace(world, whole=lambda: whole(*models())) if is_sharded(accelerator) else world


def policy_and_reference(
    model: Model,
    ref_model: ModelSource | None,
    tokenizer: PreTrainedTokenizerBase,
    precision: Precision,
    sharded: bool,
    ref_adapter: str | None = None,
    **settings: Any,
) -> tuple[LanguageModel, LanguageModel]:
    """Without `ref_model`, the reference is the policy as it is now, at the cost of a copy of its trainable weights."""
    if ref_model is model:
        raise ValueError("ref_model is the model itself, so it would move with it. Pass None, or a separate copy.")
    policy = LanguageModel(model, tokenizer, **settings)
    config = policy.network.config
    if hasattr(config, "output_router_logits") and getattr(config, "router_aux_loss_coef", None):
        warnings.warn(
            f"The model's auxiliary router loss (router_aux_loss_coef={config.router_aux_loss_coef}) is not applied, "
            "so nothing balances its experts: the objective is the divergence from the target alone.",
            stacklevel=2,
        )
    if not sharded:  # A sharded model expects a backward pass after each differentiable one.
        check_adapters(policy.network)
    with whole(model):
        choose_shortcuts(policy, precision, sharded)
        if ref_model is None:
            reference = policy.variant(weights=OtherAdapter(model, ref_adapter)) if ref_adapter else policy.frozen()
            identify(reference)
            policy.plan(TRAINED_COPIES)
            return policy, reference
    other = load_like(ref_model, model, {"dtype": policy.network.base.dtype})
    trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    if any(id(parameter) in trained for parameter in other.parameters()):
        raise ValueError("ref_model shares trainable weights with the model, so it would move with it. Pass None.")
    if is_movable(other):
        # Unequal precisions would make the log-ratio noisy from the start.
        other.to(policy.network.device, policy.network.base.dtype if other.dtype != model.dtype else None)
    with whole(other):
        reference = sibling(other, policy, precision=policy.shortcuts.autocast, sharded=sharded)
        identify(reference)
    policy.plan(TRAINED_COPIES)
    return policy, reference


def build_target(
    trainer: Any, ref_model: Any, reward_funcs: Any, reward_tokenizers: Any, reward_model: Any
) -> tuple[LanguageModel, Target]:
    args, tokenizer, dataset = trainer.args, trainer.processing_class, trainer.train_dataset
    rewards = named_rewards(reward_funcs, reward_tokenizers, access_of(trainer.model).get("token"))
    weights = list(args.reward_weights or [1.0] * len(rewards))
    added = args.resolve(tokenizer, len(dataset) if hasattr(dataset, "__len__") else None)
    args.configure(trainer.callback_handler.callbacks)
    if reward_model is not None:
        added = {"reward_model": TokenReward(reward_model, tokenizer), **added}
        if is_movable(reward_model):
            reward_model.to(args.device)
    policy, reference = policy_and_reference(
        trainer.model,
        ref_model,
        tokenizer,
        precision_of(args.mixed_precision, args.auto_precision),
        is_sharded(trainer.accelerator),
        args.ref_adapter_name,
        max_new_tokens=args.max_completion_length,
        temperature=args.temperature,
        stop_ids=args.eos_token_id,
        max_prompt_length=args.max_prompt_length,
        chat_template_kwargs=args.chat_template_kwargs,
        chunk_tokens=args.chunk_tokens,
        chunk_samples=args.chunk_samples,
    )
    target = Target(
        reference,
        features=args.features,
        moments=args.moments,
        moment_columns=args.moment_columns,
        constraints=args.constraints,
        moments_by=args.moments_by,
        reward_funcs={**rewards, **added},
        reward_weights=weights + [1.0] * len(added),
        beta=args.beta,
        skip_none_rewards=args.skip_none_rewards,
    )
    separate = [] if ref_model is None else [reference.network.model]
    policy.world = reference.world = world_of(trainer.accelerator, lambda: [trainer.model_wrapped, *separate])
    return policy, target


def learns_from_list(args: GDCConfig, target: Target, has_proposal: bool) -> bool:
    """Whether the exact gradient of a `Choice` replaces sampling. Any setting that is about sampling says no."""
    about_sampling = has_proposal or args.use_vllm or args.proposal != "policy" or args.constraint_rate
    return bool(listed_feature(target)) and args.divergence in (None, "kl") and not about_sampling


def choose_divergence(args: GDCConfig, target: Target) -> Divergence:
    pointwise = target.constrained or bool(args.moment_columns)
    pointwise = pointwise or any(low == 1 or high == 0 for low, high in target.bounds.T)
    if args.constraint_rate and not pointwise:
        raise ValueError("constraint_rate is set, but there are no constraints.")
    if target.keeps_best:
        for name in ("divergence", "constraint_rate"):
            if getattr(args, name) is not None:
                raise ValueError(f"{name} has no effect on a reward with beta=0. Set coverage, or a beta above 0.")
        return "reverse_kl"  # As there, training needs no Z.
    if args.divergence is not None:
        return args.divergence
    return "reverse_kl" if target.declaration.rewards and not pointwise else "js"
