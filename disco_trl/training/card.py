"""The model card: what was declared, what was measured, and how to sample."""

import json
import re

from huggingface_hub import ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from ..ebm.declaration import describe
from ..ebm.target import Target
from ..kinds import Record, ScorerFunction, Text
from ..lm.adapters import active_adapters
from ..lm.identity import identify
from ..lm.kinds import Model
from ..lm.places import is_local
from ..maths.divergences import Divergence
from ..measuring.evaluation import Evaluation
from ..measuring.statistics import LABELS
from ..scorers.base import to_dict

_MOST_ROWS = 100


def _text(value: object) -> str:
    """As Markdown that shows these very characters."""
    return re.sub(r"[\\`*_{}\[\]<>&|!#~$@]|:(?=/)", lambda m: f"&#{ord(m[0])};", " ".join(str(value).split()))


def _code(value: object) -> str:
    """As a Python literal that cannot close its code fence."""
    return repr(value).replace("`", r"\x60")


def model_card(
    target: Target,
    model: Model | None,
    evaluation: Evaluation | None,
    divergence: Divergence,
    prompt: Text | None,
    name: str,
    location: str,
    dataset_name: str | None,
    tags: list[str],
    figures: list[str],
    vocabulary: int | None,
) -> str:
    """The card's text, which holds no local path.

    `prompt` shows only the kind of prompts trained on, since users' own are not ours to publish; None for none.
    `vocabulary` is the number of embeddings, if an adapter's base must be resized to it.
    """
    lm, declaration = target.reference, target.declaration
    record, adapters = identify(lm), active_adapters(model)
    adapter = model.peft_config[adapters[0]] if model is not None and adapters else None
    loaded = adapter and adapter.base_model_name_or_path
    base, adapted = _public(record["name"]), _public(loaded)
    roles = dict.fromkeys(declaration.features, "logged")
    roles |= {feature: f"mean {describe(*goal)}" for feature, goal in declaration.moments.items()}
    roles |= dict.fromkeys(declaration.constraints, "always")
    declared = [(feature, role, declaration.features[feature]) for feature, role in roles.items()]
    for (reward, scorer), weight in zip(declaration.rewards.items(), declaration.reward_weights, strict=True):
        declared.append((reward, f"reward, weight {weight:g}, β = {target.beta:g}", scorer))
    rows = [row for row in evaluation.table(evaluation.tolerance) if "low" in row] if evaluation else []
    rows.sort(key=lambda row: row["group"] is not None)
    quantization = record["quantization"] and {
        k: v for k, v in record["quantization"].items() if k.startswith(("load_", "bnb_"))
    }

    environment = Environment(loader=PackageLoader(__package__, ""), trim_blocks=True, undefined=StrictUndefined)
    environment.filters.update(text=_text, code=_code)
    body = environment.get_template("card.md.jinja").render(
        name=name,
        location=location,
        base=base,
        adapted=adapted,
        revision=record["revision"] if adapted == base else adapted and adapter and adapter.revision,
        vocabulary=vocabulary,
        dtype=str(lm.network.base.dtype).removeprefix("torch."),
        quantization=quantization and {**quantization, "llm_int8_threshold": 0.0},
        adapters=adapters if hasattr(model, "get_base_model") else ["default"] * bool(adapters),
        auto_class="AutoModelForSeq2SeqLM" if lm.network.is_encoder_decoder else "AutoModelForCausalLM",
        lm=lm,
        declared=[{"name": n, "role": role, "scorer": _summary(scorer)} for n, role, scorer in declared],
        moments_by=declaration.moments_by,
        divergence=divergence if isinstance(divergence, str | float) else "the user's own",
        rows=[{**row, "label": _label(row)} for row in rows[:_MOST_ROWS]],
        omitted=len(rows[_MOST_ROWS:]),
        samples=evaluation and len(evaluation.census),
        trusted=evaluation and evaluation.figures["trusted"],
        figures=figures,
        unconditional=prompt is None,
        prompt=lm.tokenizer.decode(lm.encode([""])[0].ids)
        if prompt is None
        else "The"
        if isinstance(prompt, str)
        else "chat",
    )
    metadata = ModelCardData(
        base_model=base,
        datasets=_public(dataset_name),
        library_name="peft" if adapters else "transformers",
        model_name=name,
        pipeline_tag="text-generation",
        tags=list(dict.fromkeys(tags)),
    )
    return f"---\n{metadata.to_yaml()}\n---\n\n{body}\n"


def _label(row: Record) -> str:
    group = None if row["group"] is None else f"({row['group']})"
    return " ".join(filter(None, (LABELS.get(row["quantity"], row["quantity"]), row["feature"], group)))


def _public(name: str | None) -> str | None:
    return None if not name or is_local(str(name)) else name


def _without_paths(data: object, key: str = "") -> object:
    if isinstance(data, dict):
        return {name: _without_paths(value, name) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [_without_paths(value) for value in data]
    return "(local)" if key in ("model", "tokenizer") and data and not _public(str(data)) else data


def _summary(scorer: ScorerFunction) -> str:
    data = to_dict(scorer)
    return json.dumps(_without_paths(data), ensure_ascii=False)[:400] if data else "the author's own code"
