"""The host's own work in a step, which a GPU would wait for: processor time on one thread, on the stand-in device.

It leaves out the model's passes, its output layer and its optimizer, and the inside of every kernel on the device. The
call of each kernel counts, and costs more on the stand-in than a launch on CUDA.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pkgutil import resolve_name

ROOT = Path(__file__).resolve().parents[1]
VOCABULARY, BATCH = 4096, 256


class Stopwatch:
    """Processor time that is neither in a kernel nor in a method given to `leave_out`."""

    def __init__(self, counts):
        self.counts, self.left_out, self.depth = counts, 0.0, 0

    def __call__(self):
        return time.process_time() - self.counts.seconds - self.left_out

    def leave_out(self, owner, name):
        work = getattr(owner, name)

        @functools.wraps(work)
        def untimed(*args, **kwargs):
            start, self.depth = self(), self.depth + 1
            try:
                return work(*args, **kwargs)
            finally:
                self.depth -= 1
                self.left_out += 0 if self.depth else self() - start

        setattr(owner, name, untimed)


def measure(tokens, steps):
    """Each step's milliseconds but the first's, for whichever `disco_trl` is importable."""
    sys.path.append(str(ROOT / "tests"))
    os.environ["ACCELERATE_TORCH_DEVICE"] = "sim:0"
    import second_device
    import torch
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer
    from peft import LoraConfig
    from step import made_up_tokenizer
    from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback, TrainerCallback

    from disco_trl import DistributionalTrainer, GDCConfig, scorers
    from disco_trl.lm.network import Network

    class Clock(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            stamps.append(watch())

    # The guide takes a while to earn a say, and is not consulted until then.
    try:
        resolve_name("disco_trl.critics.token_critic:TokenCritic")._say = lambda *_: 0.9
    except ImportError:  # Version 0.3.0
        resolve_name("disco_trl.training.credit:Credit")._deserved = lambda *_: 0.9
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    model, stamps = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", **shape)), []
    words = scorers.Keywords([f"w{index}" for index in range(100, 100 + VOCABULARY // tokens // 2)])
    settings = {"max_completion_length": tokens, "per_device_train_batch_size": BATCH, "max_steps": steps}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "use_cpu": False, "bf16": False, "logging_steps": steps}
    with tempfile.TemporaryDirectory() as folder, second_device.counting() as counts:
        config, watch = GDCConfig(folder, constraints=[words], fit_samples=BATCH, **settings), Stopwatch(counts)
        adapter, tokenizer = LoraConfig(fan_in_fan_out=True), made_up_tokenizer(VOCABULARY)
        trainer = DistributionalTrainer(config, tokenizer, model, peft_config=adapter, callbacks=[Clock()])
        trainer.remove_callback(PrinterCallback)
        for owner, name in ((Network, "__call__"), (Accelerator, "backward"), (AcceleratedOptimizer, "step")):
            watch.leave_out(owner, name)
        head = type(trainer.policy.head)
        for name in filter(lambda name: not name.startswith("_") and callable(getattr(head, name)), dir(head)):
            watch.leave_out(head, name)
        trainer.train()
    assert trainer.state.log_history[0]["guide"] > 0.89, "The guide missed a step, so some of its time is missing."
    return [1000 * (after - before) for before, after in zip(stamps, stamps[1:], strict=False)]


def timed(checkout, tokens, steps):
    command = [sys.executable, __file__, "--alone", "--tokens", str(tokens), "--steps", str(steps)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout)}, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[24, 256])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--against", help="The checkout of another commit, to time beside this one")
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.alone:
        return print("\n" + json.dumps(measure(options.tokens[0], options.steps)))
    for tokens in options.tokens:
        for checkout in filter(None, (ROOT, options.against)):
            found = timed(checkout, tokens, options.steps)
            spread = f"{min(found):.0f} to {max(found):.0f}"
            print(f"{BATCH} × {tokens}, {checkout}: {statistics.median(found):.0f} ms ({spread})", flush=True)


if __name__ == "__main__":
    main()
