"""Two real processes against one. Ranks share one stream of randomness, so both draw the same samples."""

import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import tiny
import torch
from peft import PeftModel

SCRIPT = Path(__file__).with_name("rank.py")


def launch(backend, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master_addr", "127.0.0.1", "--master_port", str(free.getsockname()[1])]
    launcher = (
        [] if backend in ("single", "plain") else ["-m", "torch.distributed.run", "--nproc_per_node", "2", *address]
    )
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    environment = os.environ | loopback | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, *launcher, SCRIPT, backend, folder],
        env=environment,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return [torch.load(file) for file in sorted(folder.glob("result-*.pt"))]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return cache(lambda backend: launch(backend, tmp_path_factory.mktemp(backend))[0])


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        ("ddp", "MULTI_CPU"),
        ("fsdp2", "FSDP"),
        pytest.param("zero2", "DEEPSPEED", marks=pytest.mark.deepspeed),
        pytest.param("zero3", "DEEPSPEED", marks=pytest.mark.deepspeed),
    ],
)
def test_two_processes_match_one(alone, tmp_path, backend, kind):
    ranks, single = launch(backend, tmp_path), alone("single" if backend == "ddp" else "plain")
    policy, reference = single["scores"]
    assert [(rank["backend"], rank["processes"]) for rank in ranks] == [(kind, 2)] * 2 and single["processes"] == 1
    assert ranks[0]["drawn"] != ranks[1]["drawn"] and ranks[0]["drawn"] + ranks[1]["drawn"] == single["drawn"]
    assert (policy - reference).abs().max() > 0.1
    for rank in ranks:
        torch.testing.assert_close(rank["scores"], single["scores"], atol=1e-3, rtol=0)
        torch.testing.assert_close(rank["resumed"], rank["scores"], atol=1e-5, rtol=0)
        assert rank["lambdas"] == pytest.approx(single["lambdas"], abs=1e-4)
        assert rank["metrics"] == pytest.approx(single["metrics"], abs=1e-3, nan_ok=True) and rank["evaluated"] == 63
        assert rank["sampled"] == single["sampled"] and "only on the last process" in rank["error"]
    saved = PeftModel.from_pretrained(tiny.model("llama"), tmp_path)
    torch.testing.assert_close(tiny.log_probs(saved, (tiny.A,)).float(), policy, atol=1e-3, rtol=0)
