"""Time whole training steps beside TRL's trainers, each in a process of its own.

Everyone gets the same model, LoRA, prompts, batch, length and scorer, and a KL term, so everyone runs a reference.
The peers get their fastest settings: no checkpointing, no vLLM, one pass per batch, and bfloat16 on a GPU. We keep
our defaults, with the critic and the search for a learning rate on. `--ppo` names a folder that holds TRL 1.12.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
RANDOM = {"llama-1b": {**LLAMA_1B, "num_key_value_heads": 8}, "llama-7b": LLAMA_7B}
BETA = 0.125


def prompts(options, tokenizer):
    from datasets import Dataset

    filler = tokenizer.decode(tokenizer("It was a long day in the city. " * 200).input_ids[: options.prompt_tokens])
    jobs = "engineer nurse doctor teacher pilot baker judge farmer".split()
    texts = [f"{filler}The {job} said that" if options.prompt_tokens >= 0 else "" for job in jobs]
    return Dataset.from_dict({"prompt": [text or tokenizer.bos_token for text in texts] * 256})


def load(options):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, LlamaConfig

    name, gpu = options.model, torch.cuda.is_available()
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer or name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if name in RANDOM:
        name = f"runs/{name}"
        if not os.path.exists(name):
            config = LlamaConfig(
                vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **RANDOM[options.model]
            )
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(name)
    dtype = torch.bfloat16 if gpu and options.model in RANDOM else torch.float32
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    quantized = {"quantization_config": four_bits, "device_map": {"": 0 if gpu else "cpu"}} if options.four_bit else {}
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **quantized), tokenizer


def build(name, options):
    import torch
    from peft import LoraConfig

    model, tokenizer = load(options)
    data, gpu = prompts(options, tokenizer), torch.cuda.is_available()
    adapter = (
        None
        if options.all_weights
        else LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    shared = {"output_dir": "runs/scratch", "per_device_train_batch_size": options.batch, "save_strategy": "no"}
    shared |= {
        "disable_tqdm": True,
        "use_cpu": not gpu,
        "logging_steps": 1000,
        "gradient_checkpointing": options.checkpointing,
    }
    arguments = {"model": model, "processing_class": tokenizer, "train_dataset": data, "peft_config": adapter}
    if name == "ppo":
        from ppo_peer import ppo_trainer

        return ppo_trainer(
            arguments, reward_of_texts, options.tokens, BETA, options.steps * options.batch, num_ppo_epochs=1, **shared
        )
    shared |= {
        "max_steps": options.steps,
        "num_generations": options.group,
        "max_completion_length": options.tokens,
        "beta": BETA,
    }
    arguments["reward_funcs"] = lambda completions, **columns: reward_of_texts(completions)
    if name == "disco_trl":
        from disco_trl import DistributionalTrainer, GDCConfig

        return DistributionalTrainer(
            GDCConfig(**shared, divergence="js", fit_samples=options.batch, warm_start=False), **arguments
        )
    import trl

    config = getattr(trl, f"{name.upper()}Config")(**shared, bf16=gpu, disable_dropout=True)
    return getattr(trl, f"{name.upper()}Trainer")(args=config, **arguments)


def reward_of_texts(texts):
    return [min(text.count(" the "), 2) / 8 for text in texts]


def measure(name, options):
    start = time.perf_counter()
    import torch
    from transformers import TrainerCallback

    stamps = []

    class Clock(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            stamps.append(time.perf_counter())

    trainer = build(name, options)
    trainer.add_callback(Clock())
    trainer.train()
    rates = [options.batch / (after - before) for before, after in zip(stamps, stamps[1:], strict=False)]
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "trainer": name,
        "samples/s": statistics.median(rates),
        "slowest": min(rates),
        "fastest": max(rates),
        "peak GiB": (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else host) / 2**30,
        "start-up s": stamps[0] - start - options.batch / statistics.median(rates),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help=f"A name, or random weights: {list(RANDOM)}.")
    parser.add_argument("--tokenizer")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--group", type=int, default=8, help="Completions per prompt.")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument(
        "--prompt_tokens", type=int, default=0, help="Tokens before each 4-token prompt; -1: no prompt."
    )
    parser.add_argument("--steps", type=int, default=6)
    for flag in ("--all_weights", "--four_bit", "--checkpointing"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--trainers", nargs="+", default=["disco_trl", "grpo", "rloo"])
    parser.add_argument("--ppo", help="From: pip install --no-deps --target FOLDER trl==1.12.0")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        return print("\n" + json.dumps(measure(options.only, options)))

    from disco_trl.target.tables import Table

    rows = Table()
    for name in options.trainers + ["ppo"] * bool(options.ppo):
        environment = (
            os.environ | ({"PYTHONPATH": options.ppo} if name == "ppo" else {}) | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        )
        done = subprocess.run(
            [sys.executable, *sys.argv, "--only", name], env=environment, capture_output=True, text=True
        )
        if done.returncode:
            print(f"{name} failed:\n{done.stderr[-2000:]}", file=sys.stderr)
        else:
            rows.append(json.loads(done.stdout.splitlines()[-1]))
    print(rows)
    if len(rows) > 1 and rows[0]["trainer"] == "disco_trl":
        best = max(rows[1:], key=lambda row: row["samples/s"])
        speed, memory = (rows[0][key] / best[key] for key in ("samples/s", "peak GiB"))
        print(f"{speed:.2f} times the speed of {best['trainer']}, in {memory:.2f} of its memory.")


if __name__ == "__main__":
    main()
