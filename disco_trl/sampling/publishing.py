"""Samples as a dataset on the Hub, with a card whose figures are counted from the rows themselves."""

import io
import statistics
from collections import Counter

from huggingface_hub import CommitOperationAdd, DatasetCardData, HfApi

from ..ebm.declaration import describe
from ..ebm.describing import card_template, declared_rows, public, shortened
from ..ebm.target import Target
from ..kinds import Record
from ..lm.identity import identify
from ..scorers.calling import text_of
from .samples import Samples

_ROWS_FILE, _MOST_LABELS = "data/train-00000-of-00001.parquet", 50


class DatasetRepository:
    """Opening it creates the repository, so that a wrong name or token shows before any sample is drawn."""

    def __init__(
        self, name: str, token: str | None = None, private: bool | None = None, overwrite: bool = False
    ) -> None:
        self._api = HfApi(token=token)
        self.name = self._api.create_repo(name, private=private, repo_type="dataset", exist_ok=True).repo_id
        if not overwrite and {*self._api.list_repo_files(self.name, repo_type="dataset")} - {".gitattributes"}:
            raise FileExistsError(f"The dataset {self.name} already has files. Choose another name, or overwrite it.")

    def push(self, samples: Samples, target: Target) -> str:
        """Upload the rows and their card in one commit, and return its address. The input's columns go with them."""
        if not len(samples):
            raise ValueError("There are no rows to push.")
        samples.to_dataset().to_parquet(rows := io.BytesIO())
        files = {_ROWS_FILE: rows.getvalue(), "README.md": dataset_card(samples, target, self.name).encode()}
        operations = [CommitOperationAdd(path, content) for path, content in files.items()]
        message = f"Add {len(samples):,} rows"
        return self._api.create_commit(self.name, operations, commit_message=message, repo_type="dataset").commit_url


def dataset_card(samples: Samples, target: Target, name: str) -> str:
    lm, texts = target.reference, [text_of(completion).strip() for completion in samples.completions]
    columns: dict[str, list] = {key: [row[key] for row in samples.features] for key in target.declaration.features}
    counted = {key: values for key, values in columns.items() if isinstance(values[0], str | bool)}
    body = card_template(__package__, "card.md.jinja").render(
        name=name,
        base=public(identify(lm)["name"]),
        lm=lm,
        declared=declared_rows(target.declaration, target.beta),
        moments_by=target.declaration.moments_by,
        rows=len(texts),
        distinct=len(set(texts)),
        prompts=len(set(map(text_of, samples.prompts))),
        words=statistics.quantiles([len(text.split()) for text in texts * 2], n=10, method="inclusive")[::4],
        cut_off=None if lm.served else sum(ids[-1] not in lm.stop_ids for ids in samples.completion_ids),
        labels={key: _counts(target, key, values) for key, values in counted.items()},
        most_labels=_MOST_LABELS,
        means=[_mean(target, key, values) for key, values in columns.items() if key not in counted],
        diagnostics=samples.diagnostics,
    )
    metadata = DatasetCardData(
        annotations_creators="machine-generated",
        language_creators="machine-generated",
        task_categories=["text-generation"],
        tags=["synthetic", "disco-trl"],
        configs=[{"config_name": "default", "data_files": [{"split": "train", "path": _ROWS_FILE}]}],
    )
    return f"---\n{metadata.to_yaml()}\n---\n\n{body}\n"


def _counts(target: Target, feature: str, values: list) -> list[Record]:
    goal = (1.0, 1.0) if feature in target.declaration.constraints else target.declaration.goals.get(feature)
    wanted: dict = goal if isinstance(goal, dict) else {True: goal} if goal else {}
    counts = Counter(dict.fromkeys(wanted, 0))
    counts.update(values)
    return [
        {"label": shortened(str(label), 80), "rows": rows, "wanted": label in wanted and describe(*wanted[label])}
        for label, rows in counts.most_common()
    ]


def _mean(target: Target, feature: str, values: list[float]) -> Record:
    goal = target.declaration.moments.get(feature)
    found = {"mean": statistics.fmean(values), "least": min(values), "most": max(values)}
    return {"name": feature, "wanted": goal and describe(*goal), **found}
