"""Time one trainer's whole steps on one case, and print the result as JSON. `speed.py` runs this for each pair.

Everyone gets the same model, adapter, prompts, batch, length and scorer, and a KL term, so everyone runs a reference.
The peers get their fastest settings: no checkpointing, no vLLM, one pass per batch, and bfloat16 on a GPU. We keep
our defaults, with the critic and the search for a learning rate on.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
# Models with random weights and a made-up vocabulary, which need no network. The first has distilgpt2's shape.
RANDOM = {
    "gpt2-82m": ("gpt2", {"n_layer": 6, "vocab_size": 50257}),
    "llama-1b": ("llama", {**LLAMA_1B, "num_key_value_heads": 8, "vocab_size": 49152}),
    "llama-7b": ("llama", {**LLAMA_7B, "vocab_size": 32000}),
}
JOBS = "engineer nurse doctor teacher pilot baker judge farmer cook poet clerk guard actor priest tailor vet"
FILLER = "It was a long day in the city. "
SMOL, BETA = "HuggingFaceTB/SmolLM2-135M", 0.125


@dataclass(frozen=True)
class Case:
    """`fillers` are the numbers of tokens put before the 4-token prompts, in turn. With none, there is no prompt.

    With `gib`, the rest of a GPU's memory is taken first.
    """

    model: str = "distilbert/distilgpt2"
    batch: int = 64
    group: int = 8
    tokens: int = 24
    fillers: tuple[int, ...] = (0,)
    weights: str = "LoRA"
    checkpointing: bool = False
    steps: int = 4
    divergence: str | None = None
    gib: int | None = None
    vllm: bool = False


def prompts(case, tokenizer):
    from datasets import Dataset

    filler = tokenizer(FILLER * 200, add_special_tokens=False, verbose=False).input_ids
    texts = [
        f"The {job} said that{' ' * bool(size)}{tokenizer.decode(filler[:size])}".rstrip()
        for job, size in zip(JOBS.split(), case.fillers * 16, strict=False)
    ]
    return Dataset.from_dict({"prompt": (texts or [tokenizer.bos_token] * 16) * 128})


def made_up_tokenizer(size):
    """One token in 32 holds the word that the reward counts."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = list(dict.fromkeys(f"<end> The said that {JOBS} {FILLER}".split()))
    words += [f"w{index}" if index % 32 else f"the w{index}" for index in range(len(words), size)]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token=words[-1]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece(cleanup=False)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<end>", eos_token="<end>")


def saved_at_random(name):
    import torch
    import transformers as tf

    folder, (kind, shape) = f"runs/random/{name}", RANDOM[name]
    if not os.path.exists(f"{folder}/tokenizer.json"):
        config = tf.AutoConfig.for_model(kind, **shape, bos_token_id=0, eos_token_id=0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        made_up_tokenizer(config.vocab_size).save_pretrained(folder)
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
    return folder


def load(case):
    import torch
    import transformers as tf

    name, gpu = saved_at_random(case.model) if case.model in RANDOM else case.model, torch.cuda.is_available()
    tokenizer = tf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    settings = {"dtype": torch.bfloat16 if gpu and case.model.startswith("llama") else torch.float32}
    if case.weights == "4-bit":
        bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": settings["dtype"]}
        settings |= {"quantization_config": tf.BitsAndBytesConfig(**bits), "device_map": {"": 0 if gpu else "cpu"}}
    seq2seq = tf.AutoConfig.from_pretrained(name).is_encoder_decoder
    return (tf.AutoModelForSeq2SeqLM if seq2seq else tf.AutoModelForCausalLM).from_pretrained(
        name, **settings
    ), tokenizer


def reward_of_texts(texts):
    return [min(text.count(" the "), 2) / 8 for text in texts]


def train(name, case, tick):
    """Calls `tick` after each step."""
    import torch
    from peft import LoraConfig
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            tick()

    model, tokenizer = load(case)
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type=task)
    arguments = {"model": model, "processing_class": tokenizer, "train_dataset": prompts(case, tokenizer)}
    arguments["peft_config"] = None if case.weights == "all weights" else adapter
    if name == "disco":
        from disco_peer import tune

        return tune(arguments, reward_of_texts, BETA, case, tick)
    if name == "disco_trl.ppo_loop":
        return loop(arguments, case, tick)
    shared = {"output_dir": "runs/scratch", "per_device_train_batch_size": case.batch, "save_strategy": "no"}
    shared |= {"disable_tqdm": True, "use_cpu": not torch.cuda.is_available(), "logging_steps": 1000}
    trainer = build(name, case, arguments, {**shared, "gradient_checkpointing": case.checkpointing})
    trainer.add_callback(Clock())
    trainer.train()


def build(name, case, arguments, shared):
    if name == "PPO":
        from ppo_peer import ppo_trainer

        episodes = case.steps * case.batch
        return ppo_trainer(arguments, reward_of_texts, case.tokens, BETA, episodes, num_ppo_epochs=1, **shared)
    shared |= {"max_steps": case.steps, "max_completion_length": case.tokens, "beta": BETA}
    arguments["reward_funcs"] = lambda completions, **columns: reward_of_texts(completions)
    if name == "disco_trl.ppo":
        from disco_trl.ppo import PPOConfig, PPOTrainer

        return PPOTrainer(PPOConfig(**shared, num_ppo_epochs=1, temperature=1.0, stop_token="eos"), **arguments)
    if name == "disco_trl":
        from disco_trl import DistributionalTrainer, GDCConfig

        config = GDCConfig(**shared, num_generations=case.group, divergence=case.divergence, use_vllm=case.vllm)
        return DistributionalTrainer(config, **arguments)
    import trl

    # TRL's trainers need two completions of a prompt.
    shared |= {"num_generations": max(2, case.group), "bf16": not shared["use_cpu"], "disable_dropout": True}
    return getattr(trl, f"{name}Trainer")(args=getattr(trl, f"{name}Config")(**shared), **arguments)


def loop(arguments, case, tick):
    from peft import get_peft_model

    from disco_trl.ppo_loop import PPOConfig, PPOTrainer

    tokenizer, model = arguments["processing_class"], get_peft_model(arguments["model"], arguments["peft_config"])
    trainer = PPOTrainer(PPOConfig(batch_size=case.batch, ppo_epochs=1, init_kl_coef=BETA), model, tokenizer=tokenizer)
    texts = arguments["train_dataset"][: case.batch]["prompt"]
    queries = [tokenizer(text, return_tensors="pt").input_ids[0] for text in texts]
    for _ in range(case.steps):
        responses = trainer.generate(queries, return_prompt=False, max_new_tokens=case.tokens)
        trainer.step(queries, responses, reward_of_texts(tokenizer.batch_decode(responses)))
        tick()


def measure(name, case):
    start = {clock: clock() for clock in (time.perf_counter, time.process_time)}
    import torch

    # On one thread of a CPU, processor time is the same as wall time, but other programs do not add to it.
    gpu, stamps, searching = torch.cuda.is_available(), [], [0.0]
    clock = time.perf_counter if gpu or torch.get_num_threads() > 1 else time.process_time
    if case.model in RANDOM:
        saved_at_random(case.model)
    ballast = torch.empty(0, dtype=torch.uint8)
    if gpu and case.gib:
        torch.cuda.empty_cache()
        ballast = ballast.new_empty(max(torch.cuda.mem_get_info()[1] - (case.gib << 30), 0), device="cuda")

    def counted(work):
        def counting(*args):
            before, result = clock(), work(*args)
            searching[0] += (clock() - before) * bool(stamps)
            return result

        return counting

    if name.startswith("disco_trl"):
        from disco_trl.learning.probe import StepProbe

        StepProbe.mark, StepProbe.limit = counted(StepProbe.mark), counted(StepProbe.limit)

    def tick():
        if gpu:
            torch.cuda.synchronize()
        stamps.append(clock())

    train(name, case, tick)
    rates = [case.batch / (after - before) for before, after in zip(stamps, stamps[1:], strict=False)]
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "rates": rates,
        "GiB": (torch.cuda.max_memory_allocated() - len(ballast) if gpu else host) / 2**30,
        "search": searching[0] / (stamps[-1] - stamps[0]),
        # The first step's excess holds any compilation and graph capture.
        "start-up": stamps[0] - start[clock] - case.batch / statistics.median(rates),
    }


def timed(name, case, ppo=None, timeout=None):
    """`measure`, in a process of its own."""
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | ({"PYTHONPATH": ppo} if name == "PPO" else {})
    command = [sys.executable, __file__, name, json.dumps(asdict(case))]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    if done.returncode:
        raise RuntimeError(f"{name} failed on {case}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    print("\n" + json.dumps(measure(sys.argv[1], Case(**json.loads(sys.argv[2])))))
