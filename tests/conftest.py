import gc
import os

# httpcore2 2.19 cannot connect with a timeout of over 24 days. The Hub's client reads this when it is imported.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86_400))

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


def pytest_collection_finish():
    gc.freeze()  # `Trainer` collects garbage in every run, and would go through all that has been imported.


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="module")
def short_study():
    """For tests that are not about learning, where the critic's first fit would take most of the time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("disco_trl.critics.token_critic._STUDY_STEPS", 16)
        yield


@pytest.fixture(autouse=True)
def seeded():
    transformers.set_seed(0)
