"""Write `api.md` and `settings.md` from the docstrings and the config's help: `python docs/reference.py`."""

import inspect
import textwrap
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name

import griffe

import disco_trl
from disco_trl import GDCConfig, scorers

NOTICE = "<!-- Written by docs/reference.py. Edit the source, and run that. -->"

# Each topic starts at the named field, and runs to the next topic's.
TOPICS = {
    "features": "What you want",
    "divergence": "How it is learned",
    "fit_samples": "Fitting, evaluation and memory",
    "use_vllm": "vLLM",
    "learning_rate": "Other defaults than in `TrainingArguments`",
}

# A name in `disco_trl`, and the members that users call.
SECTIONS = {
    "Training": {
        "DistributionalTrainer": "fit train evaluate sample generate_completions save_merged push_to_hub",
        "report.write_report": "",
    },
    "Targets": {
        "Target": "fit cover lambdas log_score save_pretrained from_pretrained",
        "ebm.fit.FitReport": "lambdas stderr ess kl",
        "ebm.fit.GroupFit": "",
        "Proposal": "",
        "Prompted": "",
        "Twist": "",
        "Served": "",
    },
    "Sampling": {
        "QRS": "sample stream diagnose resample",
        "SMC": "",
        "sampling.samples.Samples": "to_dataset",
        "sampling.samples.Sample": "",
    },
    "Measuring": {
        "audit": "",
        "measuring.evaluation.Evaluation": "table comparison decided verdict samples",
        "Table": "to_pandas",
        "measure_moments": "",
        "descriptive_gap": "",
        "measuring.descriptive.Gap": "",
    },
    "Scorers": {f"scorers.{name}": "" for name in scorers.__all__},
    "Errors": {name: "" for name in disco_trl.__all__ if name.endswith("Error")},
}


def row(*cells):
    return "| " + " | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in cells) + " |"


def settings_page():
    lines = ["# Settings", "", NOTICE, "", inspect.getdoc(GDCConfig), ""]
    lines += ["Each is also a key of the YAML file and a flag. [The glossary](concepts.md#glossary) has the symbols."]
    known = {field.name: field for field in fields(GDCConfig)}
    for name in filter(known.__contains__, GDCConfig.__annotations__):
        if name in TOPICS:
            lines += ["", f"## {TOPICS[name]}", "", row("Field", "Default", "Meaning"), "|---|---|---|"]
        lines.append(row(f"`{name}`", f"`{known[name].default!r}`", known[name].metadata["help"]))
    return "\n".join(lines) + "\n"


def call(name, thing):
    """The signature without annotations, which would treble its length."""
    if isinstance(thing, type) and issubclass(thing, Exception | list) or not callable(thing):
        return []
    given = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
    shown = [each.replace(annotation=each.empty) for each in given if not each.name.startswith("_")]
    return ["```text\n" + textwrap.fill(f"{name}{inspect.Signature(shown)}", 100, subsequent_indent="    ") + "\n```"]


def prose(thing):
    for section in griffe.Docstring(inspect.getdoc(thing) or "").parse("google", warnings=False):
        if section.kind.value in ("parameters", "attributes"):
            rows = [row(f"`{entry.name}`", entry.description) for entry in section.value]
            yield "\n".join([row(section.kind.value.capitalize()[:-1], "Meaning"), "|---|---|", *rows])
        elif section.kind.value == "text":
            yield section.value
        else:
            yield f"{section.kind.value.capitalize()}: " + " ".join(entry.description for entry in section.value)


def api_page():
    parts = [
        "# API",
        NOTICE,
        "`GDCConfig` is under [settings](settings.md). See also [the glossary](concepts.md#glossary).",
    ]
    for title, entries in SECTIONS.items():
        parts.append(f"## {title}")
        for path, members in entries.items():
            thing, name = resolve_name(f"disco_trl.{path}"), path.rpartition(".")[2]
            built_by_users = path.count(".") < 2
            parts += [f"### {name}", *(call(path, thing) if built_by_users else []), *prose(thing)]
            for member in members.split():
                own = getattr(thing, member)
                parts += [f"#### {name}.{member}", *call(member, own), *prose(own)]
    return "\n\n".join(parts) + "\n"


PAGES = {"api.md": api_page, "settings.md": settings_page}

if __name__ == "__main__":
    for page, write in PAGES.items():
        Path(__file__).with_name(page).write_text(write())
