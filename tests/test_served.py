"""`Served` against `transformers serve` on the loopback interface, and against a scripted server for failures."""

import json
import pickle
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
import tiny
from servers import Refusal, chat_reply, serving
from transformers import GenerationConfig

from disco_trl import QRS, Proposal, Served, Target, audit, scorers
from disco_trl.cli import main
from disco_trl.served import Query, ServerError

KEY = "sk-not-a-real-key"
CHAT = [{"role": "user", "content": "a b"}]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Its model's own settings decode greedily, so only a request for pure sampling gives the model's shares."""
    folder, network, tokenizer = str(tmp_path_factory.mktemp("served")), tiny.model(), tiny.tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }} {% endfor %}c"
    network.generation_config = GenerationConfig(do_sample=True, top_k=1, top_p=0.1, eos_token_id=tiny.EOS)
    network.save_pretrained(folder), tokenizer.save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--device", "cpu"]
    with open(Path(folder, "log"), "w") as log:
        server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log)
    try:
        while "Uvicorn running" not in (said := Path(folder, "log").read_text()):
            assert server.poll() is None, said
            time.sleep(0.2)
        yield Served(f"http://127.0.0.1:{port}/v1", folder, api_key=KEY, concurrency=4)
    finally:
        server.terminate()
        server.wait()


@pytest.mark.parametrize("prompt, ids", [("a b", (tiny.A, tiny.B)), (CHAT, (tiny.A, tiny.B, tiny.C))])
def test_an_audit_finds_the_models_own_shares(real, prompt, ids):
    space, features = tiny.completions(2), {"a": tiny.HAS["a"], "b": tiny.HAS["b"]}
    chances = tiny.log_probs(tiny.model(), ids, space).exp()
    table = audit(real, features, [prompt], num_samples=100, max_completion_length=2)
    found = {row["feature"]: row["value"] for row in table if row["quantity"] == "moment"}
    for name, token in (("a", tiny.A), ("b", tiny.B)):
        share = float(chances @ tiny.has(token, space))
        assert 0.1 < share < 0.9 and found[name] == pytest.approx(share, abs=4 * (share * (1 - share) / 100) ** 0.5)


def test_a_served_base_is_filtered_and_its_target_saved(real, tmp_path):
    target = Target(real, constraints=tiny.HAS["a"], max_completion_length=3)
    samples = QRS(target).sample(6, "b", seed=0)
    assert len(samples) == 6 and all("a" in text.split() for text in samples.completions)
    target.save_pretrained(tmp_path)
    assert not any(secret in (tmp_path / "target.json").read_text() for secret in (KEY, real.base_url))
    with pytest.raises(ValueError, match="model=Served"):
        Target.from_pretrained(tmp_path)
    assert QRS(Target.from_pretrained(tmp_path, real)).sample(6, "b", seed=0).completions == samples.completions


def test_a_served_model_fills_quotas_and_is_judged_by_a_local_targets_goals(real):
    declared = {"features": {"said": scorers.Choice(["a", "b"]), "a": tiny.HAS["a"]}, "max_completion_length": 3}
    samples = QRS(Target(real, **declared, moments={"a": 0.5})).sample(8, "b", quota=True, seed=0)
    assert sum(samples.to_dataset()["a"]) == 4 and samples.diagnostics["drawn"] < 60
    local = Target(tiny.model(), tiny.tokenizer(), **declared, constraints=["a"])
    table = audit(real, prompts="b", target=local, num_samples=16, max_samples=16)
    assert [row["verdict"] for row in table if row.get("verdict")] == ["missed"]


def test_the_command_line_writes_no_key(real, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_KEY", KEY)
    server = {"base_url": real.base_url, "api_key_env": "MY_KEY"}
    judge = {"type": "judge", "model": {**server, "model": real.model}, "question": "c?", "labels": ["a", "b"]}
    job = {"model_name_or_path": real.model, **server, "prompts": ["b"], "max_completion_length": 2, "use_cpu": True}
    job |= {"features": {"has": {"type": "keywords", "words": ["a"]}, "says": judge | {"other": "unsure"}}}
    Path("job.yaml").write_text(json.dumps(job | {"constraints": ["has"], "eval_samples": 8}))
    assert main(["sample", "--config", "job.yaml", "--output_file", "out.jsonl"]) == 0
    assert main(["audit", "--config", "job.yaml"]) == 0 and main(["train", "--config", "job.yaml"]) == 2
    assert main(["audit", "--config", "job.yaml", f"--api_key={KEY}"]) == 2
    rows = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert len(rows) == 8 and {row["feature/says"] for row in rows} <= {"a", "b", "unsure"}
    assert KEY not in "".join([*capsys.readouterr(), *(path.read_text() for path in Path().rglob("*.*"))])


def test_what_needs_weights_is_refused(real, tmp_path):
    target = Target(real, constraints=tiny.HAS["a"])
    attempts = [
        lambda: QRS(target, Proposal(temperature=2.0)),
        lambda: QRS(Target(tiny.model(), tiny.tokenizer(), constraints=tiny.HAS["a"]), real),
        lambda: target.log_score("a", ["b"]),
        lambda: tiny.trainer(tmp_path, real, constraints=[tiny.HAS["a"]]),
    ]
    for attempt in attempts:
        with pytest.raises(ValueError, match="no token ids, probabilities or weights"):
            attempt()
    with pytest.raises(TypeError, match="may hold a key"):
        pickle.dumps(real)


def test_requests_are_bounded_and_retried():
    lock, load, tries = threading.Lock(), [0], {}

    def answer(path, body):
        text = json.loads(body)["messages"][0]["content"]
        with lock:
            load.append(load[-1] + 1)
            tries[text] = tries.get(text, 0) + 1
        time.sleep(0.02)
        with lock:
            load.append(load[-1] - 1)
        return Refusal(429, "slow down") if text == "7" and tries[text] == 1 else chat_reply(text)

    with serving(answer) as url:
        queries = [Query([{"role": "user", "content": str(number)}], 4, 1.0) for number in range(24)]
        replies = list(Served(url, "m", concurrency=3).replies(queries))
    assert [reply.text for reply in replies] == list(map(str, range(24)))
    assert max(load) == 3 and sum(tries.values()) == 25


def test_a_refusal_costs_one_request_and_shows_no_key():
    paths = []
    with serving(lambda path, body: paths.append(path) or Refusal(401, f"{KEY} is wrong")) as url:
        judge = scorers.Judge(Served(url, "m", api_key=KEY), "Good?", ["yes", "no"])
        with pytest.raises(ServerError, match="is wrong.*api_key_env") as raised:
            audit(tiny.model(), {"good": judge}, "a", processing_class=tiny.tokenizer(), max_completion_length=3)
    assert len(paths) == 1 and KEY not in "".join(traceback.format_exception(raised.value))


def test_openais_key_goes_to_no_other_server(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, KEY)
    headers = []
    with serving(lambda path, body: chat_reply("hi"), headers) as url:
        for key in (None, "mine"):
            list(Served(url, "m", api_key=key).replies([Query(CHAT, 4, 1.0)]))
    assert KEY not in str(headers) and headers[1]["authorization"] == "Bearer mine"


def test_a_server_that_takes_only_the_protocols_fields_is_asked_in_those():
    def answer(path, body):
        known = json.loads(body).keys() <= {"model", "messages", "temperature", "top_p", "max_completion_tokens"}
        return chat_reply("hi") if known else Refusal(400, "unknown field")

    with serving(answer) as url, pytest.warns(UserWarning, match="refuses top_k"):
        assert [reply.text for reply in Served(url, "m").replies([Query(CHAT, 4, 1.0)] * 3)] == ["hi"] * 3
