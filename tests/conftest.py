import os

import datasets
import pytest
import torch
import transformers
from hypothesis import settings

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or `load_dataset` reports each local file's type to a server.
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    transformers.set_seed(0)
