"""The model card: what was declared, what was measured, and how to sample."""

from pathlib import Path

from huggingface_hub import ModelCardData
from PIL import Image

from ..ebm.describing import card_template, declared_rows, public, titles
from ..ebm.target import Target
from ..kinds import Record, Text
from ..lm.adapters import active_adapters
from ..lm.identity import identify
from ..lm.kinds import Model
from ..maths.divergences import Divergence
from ..measuring.evaluation import Evaluation
from ..measuring.statistics import LABELS

_MOST_ROWS = 100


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
    figures: list[Path],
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
    base, adapted = public(record["name"]), public(loaded)
    rows = [row for row in evaluation.table(evaluation.tolerance) if "low" in row] if evaluation else []
    # Many labels must not crowd out the rest.
    rows.sort(key=lambda row: (row["group"] is not None, row["feature"] not in ("", *declaration.features)))
    quantization = record["quantization"] and {
        k: v for k, v in record["quantization"].items() if k.startswith(("load_", "bnb_"))
    }

    names = titles(declaration)
    body = card_template(__package__, "card.md.jinja").render(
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
        declared=declared_rows(declaration, target.beta),
        moments_by=declaration.moments_by,
        divergence=divergence if isinstance(divergence, str | float) else "the user's own",
        rows=[{**row, "label": _label(row, names)} for row in rows[:_MOST_ROWS]],
        omitted=len(rows[_MOST_ROWS:]),
        samples=evaluation and len(evaluation.census),
        trusted=evaluation and evaluation.figures["trusted"],
        figures={figure.stem: _key(figure) for figure in figures},
        unconditional=prompt is None,
        prompt=lm.tokenizer.decode(lm.encode([""])[0].ids)
        if prompt is None
        else "The"
        if isinstance(prompt, str)
        else "chat",
    )
    metadata = ModelCardData(
        base_model=base,
        datasets=public(dataset_name),
        library_name="peft" if adapters else "transformers",
        model_name=name,
        pipeline_tag="text-generation",
        tags=list(dict.fromkeys(tags)),
    )
    return f"---\n{metadata.to_yaml()}\n---\n\n{body}\n"


def _label(row: Record, names: dict[str, str]) -> str:
    feature = names.get(row["feature"], row["feature"])
    group = None if row["group"] is None else f"({row['group']})"
    return " ".join(filter(None, (LABELS.get(row["quantity"], row["quantity"]), feature, group)))


def _key(figure: Path) -> str:
    """To the names that it shows as numbers, for lack of a font."""
    with Image.open(figure) as image:
        return image.info.get("Description", "")
