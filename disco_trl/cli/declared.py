"""Turn the options' plain data into scorers, datasets and models."""

import os
import pkgutil
import sys
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import get_quantization_config

from .. import scorers
from ..ebm.declaration import goal_columns
from ..ebm.prompted import Prompted
from ..lm.loading import load_model
from .files import load_rows, read_lines, read_shares, read_text
from .options import Options
from .servers import served


def build_scorer(data: Any) -> Any:
    """From `module:function`, or from plain data, where a word list or a grammar may be `{file: PATH}`."""
    if isinstance(data, str):
        if ":" not in data:
            raise ValueError(f"{data!r} is not a scorer. Write module:function, or a mapping with a type.")
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            return pkgutil.resolve_name(data)
        except AttributeError as error:
            raise ValueError(f"{data} cannot be found: {error}.") from error
    if not isinstance(data, dict):
        raise ValueError(f"{data!r} is not a scorer. Write, for instance, {{type: keywords, words: [...]}}.")
    data = dict(data)
    for key in data.keys() & {"words", "over"}:
        if isinstance(data[key], dict) and list(data[key]) == ["file"]:
            data[key] = read_lines(Path(data[key]["file"]).expanduser())
        elif isinstance(data[key], str) and "," in data[key]:
            raise ValueError(f"{key}: {data[key]!r} would be one phrase. Write a list: [{data[key]}].")
        elif isinstance(data[key], list):
            data[key] = [str(word) if type(word) is int else word for word in data[key]]
    for key in data.keys() & {"json_schema", "lark"}:
        if isinstance(data[key], dict) and list(data[key]) == ["file"]:
            data[key] = read_text(Path(data[key]["file"]).expanduser())
    if isinstance(data.get("model"), dict):
        data["model"] = served(data["model"])
    if "scorers" in data:
        data["scorers"] = [build_scorer(part) for part in data["scorers"]]
    data |= {key: build_scorer(data[key]) for key in ("scorer", "first", "second") if key in data}
    if data.get("type") == "lift" and "function" in data:
        return scorers.lift(build_scorer(data["function"]))
    if data.get("type") == "metric":
        return scorers.Metric(**{key: value for key, value in data.items() if key != "type"})
    return scorers.from_dict(data)


def resolve(options: Options) -> list:
    """Replace the config's plain data by objects, and return the reward functions."""
    job, config, model = options.job, options.config, options.model
    if not model.model_name_or_path:
        raise ValueError("Give model_name_or_path, in the config file or as a flag.")
    if not isinstance(config.features, dict | None):
        raise ValueError(f"features must map names to scorers, not {config.features!r}.")
    config.features = {name: build_scorer(data) for name, data in (config.features or {}).items()}
    config.constraints = [name if isinstance(name, str) else build_scorer(name) for name in config.constraints or []]
    if job.corpus is not None:
        if config.moments:
            raise ValueError("Give moments or a corpus to measure them on, not both.")
        config.moments = load_rows(job.corpus, ["text", "completion"], ["prompt"])
    elif not isinstance(config.moments, dict | None):
        raise ValueError(f"moments must map feature names to means, not {config.moments!r}.")
    else:
        config.moments = config.moments and {name: _goal(name, goal) for name, goal in config.moments.items()}
    loading = {"revision": model.model_revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
    given: Any = config.model_init_kwargs or {}
    config.model_init_kwargs = {key: value for key, value in loading.items() if value} | given
    return [
        data if isinstance(data, str) and ":" not in data else build_scorer(data) for data in job.reward_funcs or []
    ]


def _goal(feature: str, goal: Any) -> Any:
    """Shares may be `{file: PATH}`."""
    path = goal.get("file") if isinstance(goal, dict) and len(goal) == 1 else None
    if isinstance(path, str) and path.lower().endswith((".csv", ".tsv")):
        return read_shares(Path(path).expanduser(), feature)
    return goal


def prompts(options: Options, evaluation: bool = False) -> Any:
    """The prompts, or None for unconditional generation."""
    job, group = options.job, options.config.moments_by
    if job.prompts and job.dataset_name:
        raise ValueError("Give prompts or dataset_name, not both.")
    source = evaluation and job.eval_dataset_name or job.dataset_name
    if source is None:
        return Dataset.from_dict({"prompt": job.prompts}) if job.prompts else None
    hub = {"name": job.dataset_config, "split": job.dataset_train_split, "streaming": job.dataset_streaming}
    features: Any = options.config.features or {}
    choices = [scorer.column for scorer in features.values() if isinstance(scorer, scorers.Choice)]
    others, goals = [name for name in (group, *choices) if name], goal_columns(options.config.moment_columns)
    dataset = load_rows(source, [job.prompt_column], others, goals, **hub)
    if job.prompt_column != "prompt":
        dataset = dataset.remove_columns([*{"prompt"} & {*(dataset.column_names or ())}])
        dataset = dataset.rename_column(job.prompt_column, "prompt")
    if isinstance(dataset, Dataset) and group in dataset.column_names and group != "prompt":
        spellings: dict[str, str] = {}
        for value in map(str, dataset.unique(group)):
            if not value.strip():
                raise ValueError(f"Some rows of {source} have no {group!r}. Fill it in, or delete them.")
            if spellings.setdefault(value.strip().casefold(), value) != value:
                other = spellings[value.strip().casefold()]
                raise ValueError(f"{source} has both {other!r} and {value!r} as {group}. Spell one group one way.")
    return dataset


def proposal(options: Options) -> Prompted | None:
    return Prompted(options.job.instructions) if options.job.instructions else None


def model(options: Options, name: str | None = None) -> Any:
    """The base model, or another loaded in the same way. An adapter finds its base under the name that it has now."""
    job = options.job
    if job.base_url:
        access = {"base_url": job.base_url, "api_key_env": job.api_key_env, "concurrency": job.concurrency}
        return served({**access, "model": name or options.model.model_name_or_path})
    settings: Any = dict(options.config.model_init_kwargs or {})  # type: ignore[arg-type]
    if name not in (None, options.model.model_name_or_path):
        settings.pop("revision", None)
    base = options.model.model_name_or_path
    return load_model(name or base, settings, get_quantization_config(options.model), base, frozen=True)
