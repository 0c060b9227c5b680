"""The prompts of each step. Every process reads the same sequence, and its position follows from the step alone."""

import math
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from ..lm.prompts import Prompt, PromptEncoder, as_rows
from .config import DEFAULT_STEPS, GDCConfig

# A dataset, or any collection of rows, strings or chats.
Prompts = Iterable


class PromptStream:
    """Epoch after epoch of a dataset, each shuffled if it can be indexed. A step may span two, so none is ragged."""

    def __init__(self, dataset: Prompts | None, encode: PromptEncoder, seed: int, shuffle: bool = True) -> None:
        self.dataset: Any = as_rows(dataset)
        self.encode, self.seed, self.shuffle = encode, seed, shuffle
        streams = isinstance(self.dataset, torch.utils.data.IterableDataset) or not hasattr(self.dataset, "__getitem__")
        self.size = None if streams else len(self.dataset)
        if isinstance(self.dataset, Iterator):
            raise TypeError("Prompts are read more than once. Wrap the generator in IterableDataset.from_generator.")
        self._rows: Iterator = iter(())
        self._position = -1

    def check(self) -> None:
        """Encode every prompt now, so that a bad one cannot stop the run halfway."""
        rows = iter(self.dataset) if self.size is not None else islice(self.dataset, 64)
        if self.size is not None and not hasattr(self.dataset, "__iter__"):
            rows = (self.dataset[index] for index in range(self.size))
        seen = 0
        while block := list(islice(rows, 1024)):
            seen += len(self.encode(block))
        if not seen:
            raise ValueError("train_dataset is empty. For unconditional generation, pass none at all.")

    def generations(self, batch: int) -> int:
        """The default `num_generations`: the largest divisor of the batch up to 8, or up to a prompt's fair share."""
        most = max(8, batch // (self.size or batch))
        return max(n for n in range(1, min(most, batch) + 1) if batch % n == 0)

    def take(self, start: int, prompts: int) -> list[Prompt]:
        if start != self._position:
            self._rows = self._from(start)
        self._position = start + prompts
        return self.encode(islice(self._rows, prompts))

    def _from(self, start: int) -> Iterator:
        if self.size is None:
            return islice(self._streamed(), start, None)
        first, offset = divmod(start, self.size)
        generators = (np.random.default_rng([self.seed, epoch]) for epoch in count(first))
        orders = (own.permutation(self.size) if self.shuffle else range(self.size) for own in generators)
        return (self.dataset[int(i)] for i in islice((i for order in orders for i in order), offset, None))

    def _streamed(self) -> Iterator:
        for epoch in count():
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            yield from self.dataset


class Schedule:
    """How a config's batch sizes and run length apply to a dataset. It settles `max_steps` if nothing else did."""

    def __init__(self, args: GDCConfig, dataset: Prompts | None, encode: PromptEncoder) -> None:
        seed = args.seed if args.data_seed is None else args.data_seed
        self.prompts = PromptStream(dataset, encode, seed, args.shuffle_dataset)
        self.prompts.check()
        local = args.per_device_train_batch_size * args.gradient_accumulation_steps
        self.samples = local * args.world_size
        self.generations = args.num_generations or self.prompts.generations(self.samples)
        if self.samples % self.generations:
            raise ValueError(
                f"num_generations={self.generations} must divide the {self.samples} completions of a step "
                "(per_device_train_batch_size × gradient_accumulation_steps × processes)."
            )
        if args.num_mini_batches > local:
            raise ValueError(f"num_mini_batches={args.num_mini_batches} exceeds a process's {local} completions.")
        if args.beta == 0 and self.generations == 1:
            raise ValueError("beta=0 compares a prompt's completions, so num_generations must be 2 or more.")
        self.distinct = self.samples // self.generations
        size = None if dataset is None else self.prompts.size
        epoch = None if size is None else math.ceil(size / self.distinct)
        if args.auto_length:
            args.max_steps = max(DEFAULT_STEPS, epoch or 0)
        if args.max_steps < 0 and epoch is None:
            raise ValueError("Epochs need a dataset with a length. Set max_steps instead of num_train_epochs.")
        self.steps_per_epoch: int = epoch or args.max_steps

    def at(self, step: int) -> list[Prompt]:
        """The prompt of each completion in this step, over all processes."""
        distinct = self.prompts.take(step * self.distinct, self.distinct)
        return [prompt for prompt in distinct for _ in range(self.generations)]
