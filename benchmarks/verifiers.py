"""GRPOTrainer from TRL beside ours, with only the import changed, on two verifier tasks with many right answers.

Each trains on the same prompts and number of samples. TRL's gets the best of its rates by pass@1 on seed 0, and ours
takes that rate too. Both run again with twice the steps, so that they can be compared at equal pass@1.
They are judged on prompts that they never saw.
"""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import letter_model
import route_model
import trl
from common import kept, save_figure, write_table
from datasets import Dataset
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback

from disco_trl import audit, grpo

STEPS, BATCH, JUDGED, K = 400, 64, 128, 64
RATES = (3e-4, 1e-3, 3e-3)
SEEDS = (0, 1, 2)
LIBRARIES = {"TRL": trl, "Ours": grpo}
COLUMNS = "pass@1", "pass@32", "distinct_right@32", "seconds"


@dataclass(frozen=True)
class Task:
    module: ModuleType
    verifier: str
    tokens: int
    coverages: tuple[float, ...]


TASKS = {
    "routes": Task(route_model, "arrives", 8, (0.0, 1.0)),
    "letters": Task(letter_model, "includes", 5, (0.1, 0.5)),
}


def base_model(name):
    folder = Path("runs", f"{name}-model")
    if not (folder / "tokenizer.json").exists():
        TASKS[name].module.train(folder)
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def judge(name, model, tokenizer):
    task = TASKS[name]
    rows = audit(
        model,
        prompts=task.module.PROMPTS[:JUDGED],
        constraints=getattr(task.module, task.verifier),
        num_samples=JUDGED * K,
        max_samples=JUDGED * K,
        max_pass_k=K,
        processing_class=tokenizer,
        max_completion_length=task.tokens,
    )
    return {row["quantity"]: row["value"] for row in rows if "@" in row["quantity"]}


def train(library, name, seed, max_steps=STEPS, **fields):
    task, (model, tokenizer) = TASKS[name], base_model(name)
    start = time.process_time()
    args = library.GRPOConfig(
        "runs/scratch",
        max_steps=max_steps,
        per_device_train_batch_size=BATCH,
        max_completion_length=task.tokens,
        seed=seed,
        gradient_checkpointing=False,
        bf16=False,
        save_strategy="no",
        disable_tqdm=True,
        **fields,
    )
    prompts = Dataset.from_dict({"prompt": task.module.PROMPTS[JUDGED:]})
    trainer = library.GRPOTrainer(model, getattr(task.module, task.verifier), args, prompts, None, tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return {"seconds": time.process_time() - start, **judge(name, trainer.model, tokenizer)}


def run(library, name, seed, **fields):
    label = "-".join(f"{key}={value}" for key, value in fields.items())
    return kept(f"verifiers/{name}/{library.__name__}/{seed}/{label}", lambda: train(library, name, seed, **fields))


def compare(name):
    """The runs of the base model, TRL and ours, and the rate."""
    rate = max(RATES, key=lambda rate: run(trl, name, 0, learning_rate=rate)["pass@1"])
    base = kept(f"verifiers/{name}/base", lambda: {"seconds": 0.0, **judge(name, *base_model(name))})
    runs = {label: [run(own, name, seed, learning_rate=rate) for seed in SEEDS] for label, own in LIBRARIES.items()}
    return {"Base": [base], **runs}, rate


def summary(runs):
    """Each column's mean, and its deviation between seeds."""
    columns = {column: [own[column] for own in runs] for column in COLUMNS}
    return {
        column: f"{statistics.fmean(values):.3g}"
        + (f" ± {round(statistics.stdev(values), 3):.2g}" if len(runs) > 1 else "")
        for column, values in columns.items()
    }


def draw_figure(results):
    figure, ks = Figure((9, 3 * len(results)), layout="constrained"), [1, 2, 4, 8, 16, 32]
    for plots, (name, methods) in zip(figure.subplots(len(results), 2), results.items(), strict=True):
        for plot, kind, shown in zip(plots, ("pass", "distinct_right"), (ks, ks[1:]), strict=True):
            for (label, runs), colour in zip(methods.items(), ("#8a8f98", "#c2410c", "#1f6feb"), strict=True):
                values = [[own[f"{kind}@{k}"] for own in runs] for k in shown]
                plot.fill_between(shown, [*map(min, values)], [*map(max, values)], color=colour, alpha=0.2, linewidth=0)
                plot.plot(shown, [*map(statistics.fmean, values)], "o-", color=colour, label=label, markersize=4)
            plot.set_xscale("log", base=2)
            plot.set_xticks(shown, [*map(str, shown)])
            plot.set(title=f"{name}: {kind}@k", xlabel="k", ylim=(0, None))
            plot.legend(frameon=False)
    save_figure(figure, "verifiers")


def main():
    rows, curve = [], []
    found = {name: compare(name) for name in TASKS}
    results = {name: methods for name, (methods, _) in found.items()}
    for name in TASKS:
        longer = {
            f"{label}, twice the steps": [
                run(own, name, seed, learning_rate=found[name][1], max_steps=2 * STEPS) for seed in SEEDS
            ]
            for label, own in LIBRARIES.items()
        }
        rows += [{"Task": name, "Model": label, **summary(runs)} for label, runs in (results[name] | longer).items()]
    write_table("verifiers", "comparison", rows)
    draw_figure(results)
    for name, (methods, rate) in found.items():
        runs = {
            coverage: run(grpo, name, 0, learning_rate=rate, coverage=coverage) for coverage in TASKS[name].coverages
        }
        for coverage, own in sorted({**runs, grpo.GRPOConfig.coverage: methods["Ours"][0]}.items()):
            curve.append({"Task": name, "coverage": coverage, **{column: own[column] for column in COLUMNS[:3]}})
    write_table("verifiers", "coverage", curve)


if __name__ == "__main__":
    main()
