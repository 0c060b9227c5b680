"""The tasks of the learning suite."""

import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import letter_model
import published
import route_model
import ticket_model
from common import PYTHIA
from curves import CPU

from disco_trl import scorers

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LORA_RATES = (1e-4, 3e-4, 3e-5)


@dataclass(frozen=True)
class Task:
    """A model, a target and a budget.

    Attributes:
        features: Makes the scorers, some of which load a model.
        fields: The rest of the `GDCConfig` fields that declare the target.
        samples: The budget for training.
        fit: What a default fit adds to that. A baseline that needs no fit may train on as many more.
        pool: Held-out samples from a, for each prompt that is judged.
        judged: The prompts on which a policy is judged, if they are not those that it trains on.
        rates: The baselines' three learning rates, the likeliest first.
        passes: Filtered fine-tuning's passes over its samples.
        build: Trains the model into its folder, if it is not one to download.
    """

    model: str
    prompts: list[str]
    tokens: int
    features: Callable[[], dict]
    fields: dict
    samples: int
    pool: int
    fit: int = 1024
    judged: list[str] = field(default_factory=list)
    all_weights: bool = False
    stop_ids: list[int] | None = field(default_factory=list)
    rates: tuple[float, ...] = LORA_RATES
    passes: int = 2
    build: Callable[[str], None] | None = None

    def prepare(self):
        if self.build and not Path(self.model, "tokenizer.json").exists():
            self.build(self.model)


def train_code_model(folder):
    script = Path(__file__).parents[1] / "examples" / "code_model.py"
    subprocess.run([sys.executable, script, "--output_dir", folder], check=True)


@cache
def positive(with_prompt):
    return {"positive": scorers.Classifier(SST2, "POSITIVE", threshold=0.9995, with_prompt=with_prompt)}


def sentiment(with_prompt):
    features, fields = partial(positive, with_prompt), {"constraints": ["positive"]}
    return Task(PYTHIA, ["I thought the movie was"], 8, features, fields, samples=4096, pool=4096)


@scorers.lift
def word_length(text):
    """Letters per word. Longer words count as 12, so that one freak cannot carry the mean."""
    return statistics.fmean([min(sum(map(str.isalpha, word)), 12) for word in text.split()] or [0])


def from_curves(name, **more):
    fields = {**CPU["tasks"][name], "match_moments": False}
    features = partial(dict, fields.pop("features"))
    return Task(CPU["model"], [CPU["prompt"]], CPU["tokens"], features, fields, 4096, CPU["pool"], **more)


def verified(module, verifier, tokens):
    """A small model's prompts, of which it is judged on 64 that it never trains on."""
    return Task(
        f"runs/{module.__name__.replace('_', '-')}",
        module.PROMPTS[:256],
        tokens,
        features=lambda: {"right": verifier},
        fields={"constraints": ["right"]},
        samples=16_384,
        pool=512,
        judged=module.PROMPTS[256:320],
        all_weights=True,
        rates=(3e-4, 1e-3, 1e-4),
        build=module.train,
    )


TASKS = {
    "keyword": from_curves("keyword", fit=2048, passes=4),
    "female": from_curves("female", rates=(5.5e-5, 3e-5, 1e-4)),
    "compiles": Task(
        "runs/code-model",
        ["<s>"],
        tokens=64,
        features=lambda: {"compiles": scorers.Compiles()},
        fields={"constraints": ["compiles"]},
        samples=16_384,
        pool=4096,
        all_weights=True,
        stop_ids=None,
        passes=1,
        build=train_code_model,
    ),
    "sentiment": sentiment(with_prompt=False),
    "review": sentiment(with_prompt=True),
    "word-length": Task(
        PYTHIA,
        ["When I got home,", "The doctor said", "In recent years,", "My favourite thing is"],
        tokens=8,
        features=lambda: {"letters": word_length},
        fields={"moments": {"letters": 5.0}, "moments_by": "prompt"},
        samples=8192,
        pool=4096,
    ),
    "verifier": verified(ticket_model, ticket_model.lucky, 3),
    "topics": Task(
        PYTHIA,
        [published.PROMPT],
        tokens=8,
        features=lambda: {name: published.FEATURES[name] for name in published.ROWS[2]},
        fields={"moments": published.ROWS[2]},
        samples=27_648,
        pool=32_768,
        fit=2048,
    ),
    "letters": verified(letter_model, letter_model.includes, 5),
    "routes": verified(route_model, route_model.arrives, 8),
}
