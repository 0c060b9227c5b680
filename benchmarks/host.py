"""The host's own work in a step, which a GPU would wait for: processor time on one thread, less the model's.

The model's is all time in its forward and backward passes, its output layer and its optimizer. To time another commit,
put its checkout first on PYTHONPATH.
"""

import functools
import statistics
import sys
import tempfile
import time
from collections import Counter

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from peft import LoraConfig
from step import made_up_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback, TrainerCallback

from disco_trl import DistributionalTrainer, GDCConfig, scorers
from disco_trl.lm import model as language_model
from disco_trl.lm.network import Network

VOCABULARY, BATCH = 4096, 256
spent, running = Counter(), []


def charge(owner, name, account):
    """Time in `owner.name` goes to `account`, unless it is already going to one."""
    work = getattr(owner, name)

    @functools.wraps(work)
    def timed(*args, **kwargs):
        running.append(time.process_time())
        try:
            return work(*args, **kwargs)
        finally:
            start = running.pop()
            spent[account] += 0 if running else time.process_time() - start

    setattr(owner, name, timed)


class Clock(TrainerCallback):
    """From one step's end to the next's, since samples may be drawn before a step begins."""

    def __init__(self):
        self.steps, self.start = [], 0.0

    def on_step_end(self, *args, **kwargs):
        self.steps.append((time.process_time() - self.start - spent["model"], spent["packing"]))
        spent.clear()
        self.start = time.process_time()


def measure(tokens, steps=4):
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", **shape))
    words = scorers.Keywords([f"w{index}" for index in range(100, 100 + VOCABULARY // tokens // 2)])
    settings = {"max_completion_length": tokens, "per_device_train_batch_size": BATCH, "max_steps": steps}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False, "logging_steps": steps}
    with tempfile.TemporaryDirectory() as folder:
        config, clock = GDCConfig(folder, constraints=[words], fit_samples=BATCH, **settings), Clock()
        adapter, tokenizer = LoraConfig(fan_in_fan_out=True), made_up_tokenizer(VOCABULARY)
        trainer = DistributionalTrainer(config, tokenizer, model, peft_config=adapter, callbacks=[clock])
        trainer.remove_callback(PrinterCallback)
        head = type(trainer.policy.head)
        for name in filter(lambda name: not name.startswith("_") and callable(getattr(head, name)), dir(head)):
            charge(head, name, "model")
        trainer.train()
    host, packing = (1000 * statistics.median(values) for values in zip(*clock.steps[1:], strict=True))
    guide = trainer.state.log_history[0]["guide"]
    print(
        f"{BATCH} × {tokens}: {host:.0f} ms, of which packing {packing:.1f}; the guide's share {guide:.2f}", flush=True
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for owner, name in ((Network, "__call__"), (Accelerator, "backward"), (AcceleratedOptimizer, "step")):
        charge(owner, name, "model")
    charge(language_model.LanguageModel, "chunks", "packing")
    for tokens in map(int, sys.argv[1:] or (24, 256)):
        measure(tokens)
