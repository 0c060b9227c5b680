"""The distance from a survey's declared shares, beside cross-entropy on soft labels in the same processor time.

Both tune the same adapter on the same rows, eight to a step, and are judged by one plain forward pass per spelling.
The peer runs at several rates, and its schedule ends when our run's time, fit included, is spent. Both use bfloat16
if the processor has it.
"""

import argparse
import csv
import time
from collections import defaultdict
from functools import partial
from itertools import count

import numpy as np
import torch
from common import kept, lora, write_table
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, set_seed

from disco_trl import DistributionalTrainer, GDCConfig, scorers

OPTIONS, ROWS_A_STEP = ["Never", "Rarely", "Sometimes", "Often"], 8


def survey(tokenizer):
    """The training rows, and every fifth as held out."""
    with open("examples/survey.csv") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        text = row["prompt"]
        row["prompt"] = [{"role": "user", "content": text}] if tokenizer.chat_template else f"{text}\nAnswer:"
    return [row for index, row in enumerate(rows) if index % 5 != 4], rows[4::5]


def prompt_ids(tokenizer, row):
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=True)["input_ids"]
    return tokenizer(row["prompt"]).input_ids


def wanted(row):
    shares = torch.tensor([float(row[option].rstrip("%")) for option in OPTIONS])
    return shares / shares.sum()


def endings(model, tokenizer, prompts, answers):
    """Log-probabilities at the last places of each prompt with its answer, from one left-padded batch."""
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    batch = tokenizer.pad({"input_ids": [[*p, *a] for p, a in zip(prompts, answers, strict=True)]}, return_tensors="pt")
    places = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
    logits = model(**batch, position_ids=places, logits_to_keep=max(map(len, answers)) + 1, use_cache=False).logits
    return [row[-len(answer) - 1 :] for row, answer in zip(logits.float().log_softmax(2), answers, strict=True)]


@torch.no_grad()
def distance(model, tokenizer, rows):
    """The mean total variation distance. A reply that is no finished option counts against it."""
    forms = [[s + c + e for s in ("", " ") for c in (o, o.lower()) for e in ("", ".")] for o in OPTIONS]
    answers, found = [tokenizer.encode(form, add_special_tokens=False) for own in forms for form in own], []
    for row in rows:
        prompt, log_probs = torch.tensor([prompt_ids(tokenizer, row)]), []
        start = model.eval()(prompt, logits_to_keep=1)
        start.past_key_values.batch_repeat_interleave(len(answers))
        width = max(map(len, answers))
        ids = torch.tensor([answer + [0] * (width - len(answer)) for answer in answers])
        rest = model(ids, past_key_values=start.past_key_values).logits
        logs = torch.cat([start.logits.expand(len(answers), -1, -1), rest], 1).log_softmax(2)
        for own, answer in zip(logs, answers, strict=True):
            log_probs.append(own[range(len(answer) + 1), [*answer, tokenizer.eos_token_id]].sum())
        shares = torch.stack(log_probs).exp().view(len(OPTIONS), -1).sum(1)
        found.append(float((wanted(row) - shares).clamp(min=0).sum()))
    return float(np.mean(found))


def judged(model, tokenizer, seconds, steps):
    train, held_out = (distance(model, tokenizer, rows) for rows in survey(tokenizer))
    return {"seconds": seconds, "steps": steps, "training rows": train, "held-out rows": held_out}


def ours(name, steps, seed, **fields):
    tokenizer = AutoTokenizer.from_pretrained(name)
    config = GDCConfig(
        "runs/scratch",
        features={"answer": scorers.Choice(OPTIONS)},
        moment_columns={"answer": OPTIONS},
        max_completion_length=4,
        max_steps=steps,
        seed=seed,
        save_strategy="no",
        disable_tqdm=True,
        **fields,
    )
    trainer = DistributionalTrainer(config, model=name, train_dataset=survey(tokenizer)[0], peft_config=lora())
    trainer.remove_callback(PrinterCallback)
    start = time.process_time()
    trainer.train()
    return judged(trainer.model, tokenizer, time.process_time() - start, steps)


def cross_entropy(name, seconds, rate, seed):
    """Soft labels on the answer's first token, then the rest of one answer and its end, so a row is one sequence."""
    set_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), lora()).eval()
    space = "" if tokenizer.chat_template else " "
    answers = [tokenizer.encode(space + option, add_special_tokens=False) for option in OPTIONS]
    rows = [(prompt_ids(tokenizer, row), wanted(row)) for row in survey(tokenizer)[0]]
    order = (rows[index] for _ in count() for index in torch.randperm(len(rows)))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, start, steps = torch.optim.AdamW(weights, rate, weight_decay=0), time.process_time(), 0
    while (done := (time.process_time() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = rate * min(1 - done, (steps + 1) / 4)
        prompts, shares = zip(*(next(order) for _ in range(ROWS_A_STEP)), strict=True)
        drawn, loss = [answers[own.multinomial(1)] for own in shares], 0
        with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
            ends = endings(model, tokenizer, prompts, drawn)
        for logs, own, answer in zip(ends, shares, drawn, strict=True):
            rest = logs[range(1, len(answer) + 1), [*answer[1:], tokenizer.eos_token_id]].sum()
            loss = loss - (own @ logs[0, [answer[0] for answer in answers]] + rest) / ROWS_A_STEP
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    return judged(model, tokenizer, time.process_time() - start, steps)


def row_of(method, runs):
    means = {name.capitalize(): f"{np.mean([run[name] for run in runs]):.0f}" for name in ("seconds", "steps")}
    kinds = "training rows", "held-out rows"
    return {"Method": method} | means | {k.capitalize(): ", ".join(f"{run[k]:.3f}" for run in runs) for k in kinds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--page", help="The page of the manual to write the table in.")
    args = parser.parse_args()
    results = defaultdict(list)
    for seed in args.seeds:
        run = f"survey {args.model} {args.steps} {seed}"
        results["disco_trl, defaults"].append(own := kept(run, partial(ours, args.model, args.steps, seed)))
        for rate in args.rates:
            peer = partial(cross_entropy, args.model, own["seconds"], rate, seed)
            results[f"Cross-entropy, rate {rate:g}"].append(kept(f"{run} {rate}", peer))
    write_table(args.page, "survey", [row_of(method, runs) for method, runs in results.items()])
