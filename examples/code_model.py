"""Train a small Llama on the short functions of Python's standard library. `compilable_code.py` starts from it."""

import argparse
import ast
import sysconfig
import warnings
from pathlib import Path

from datasets import Dataset
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    DataCollatorForLanguageModeling,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)

MAX_TOKENS = 64


def short_functions(files=None):
    """Distinct functions, without docstrings or decorators, in one style."""
    root, found = Path(sysconfig.get_path("stdlib")), set()
    paths = [p for p in sorted(root.rglob("*.py")) if not {"site-packages", "test", "tests"} & set(p.parts)]
    for path in paths[:files]:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and (body := node.body[bool(ast.get_docstring(node)) :]):
                node.body, node.decorator_list = body, []
                found.add(ast.unparse(node))
    return sorted(source for source in found if len(source) < 260)


def train(folder, steps=1200, files=None):
    set_seed(0)
    functions = short_functions(files)
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(functions, vocab_size=1024, special_tokens=["<s>", "</s>", "<pad>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    rows = [[0, *ids, 1] for ids in tokenizer(functions).input_ids if len(ids) < MAX_TOKENS]
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, max_position_embeddings=256, **shape, **ids))
    args = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=32,
        learning_rate=4e-3,
        warmup_steps=0.05,
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        logging_steps=200,
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = Trainer(model, args, collator, Dataset.from_dict({"input_ids": rows}), processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", default="runs/code-model")
    parser.add_argument("--max_steps", type=int, default=1200)
    parser.add_argument("--files", type=int, help="Read only this many source files.")
    options = parser.parse_args()
    train(options.output_dir, options.max_steps, options.files)
