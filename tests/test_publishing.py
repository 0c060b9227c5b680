import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel
from servers import Hub, serving
from transformers import AutoModelForCausalLM

from disco_trl import scorers
from disco_trl.ebm import saving

pytestmark = pytest.mark.usefixtures("short_study")

PUSH = """
import re, sys, tiny, torch
from huggingface_hub import hf_hub_download
from peft import LoraConfig
from disco_trl import Target, scorers

folder, mine = sys.argv[1], {"mine": lambda completions, **_: [len(text) for text in completions]}
for kind, family in [("adapter", "gpt2"), ("full", "t5")]:
    base = f"{folder}/{family}"
    tiny.model(family).save_pretrained(base), tiny.tokenizer().save_pretrained(base)
    adapter = LoraConfig(target_modules="all-linear") if kind == "adapter" else None
    trainer = tiny.trainer(
        f"{folder}/{kind}", base, ["a b c secret-prompt"], {"peft_config": adapter},
        features={**tiny.HAS, **mine}, moments={"b": 0.7}, max_steps=4, save_strategy="steps", save_steps=2,
        push_to_hub=True, hub_model_id=f"user/{kind}", hub_token="hf_dummy_token",
    )
    trainer.train()
    from disco_trl.report import write_report
    write_report(trainer)
    trainer.push_to_hub(dataset_name="user/prompts")
    card, snippet = open(hf_hub_download(f"user/{kind}", "README.md")).read(), {}
    exec(re.search("```python(.*?)```", card, re.S)[1], snippet)  # Our own template, to show that it runs.
    torch.testing.assert_close(tiny.log_probs(snippet["model"]), tiny.log_probs(trainer.model), atol=1e-5, rtol=0)
    target = Target.from_pretrained(f"user/{kind}", scorers=mine)
    scores = [own.log_score("a", tiny.ALL) for own in (target, trainer.target)]
    torch.testing.assert_close(*scores, atol=1e-5, rtol=0)

try:
    tiny.trainer(f"{folder}/third", constraints=[tiny.HAS["a"]], push_to_hub=True, hub_model_id="user/adapter")
    sys.exit("Full weights would have been pushed beside an adapter.")
except FileExistsError as error:
    assert "holds an adapter" in str(error)
"""


def test_a_push_round_trips_and_leaks_nothing(tmp_path):
    hub = Hub()
    with serving(hub) as hub.url:
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "CI"))}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_XET": "1"}
        done = subprocess.run(
            [sys.executable, "-c", PUSH, tmp_path],
            env=environment,
            cwd=Path(__file__).parent,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr[-4000:]
    assert not [path for path in hub.paths if "telemetry" in path]
    written = [
        path.read_bytes() for kind in ("adapter", "full") for path in (tmp_path / kind).rglob("*") if path.is_file()
    ]
    assert not [data for data in written if b"hf_dummy_token" in data or b"cloudpickle" in data]
    for kind in ("adapter", "full"):
        files = hub.repositories[f"user/{kind}"]
        assert {"target.json", "training_args.bin", "figures/moments.png"} <= files.keys()
        assert not [name for name, data in files.items() if b"secret-prompt" in data]
        card = files["README.md"].decode()
        assert str(tmp_path) not in card and not [name for name in files if name.startswith("_")]
        assert all(part in card for part in ("mean 0.7", "| b | 0.7 |", "KL(p‖π)", "Khalifa", "user/prompts"))


def test_users_text_stays_text_in_the_card(tmp_path):
    name = "<script>x</script> | ![a](http://b) ```"
    trainer = tiny.trainer(tmp_path, features={name: scorers.Keywords(["b", name])}, moments={name: 0.5})
    trainer.evaluate(), trainer.create_model_card()
    card = (tmp_path / "README.md").read_text()
    assert "<script" not in card and "![a]" not in card and card.count("```") == 2


@pytest.mark.parametrize(
    "settings", [{}, {"init_lora_weights": "pissa"}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}]
)
def test_the_adapter_and_its_merged_export_load_without_this_package(tmp_path, settings):
    adapter = {"peft_config": LoraConfig(r=2, target_modules="all-linear", **settings)}
    trainer = tiny.trainer(tmp_path, tiny.model("llama"), None, adapter, constraints=[tiny.HAS["a"]], max_steps=8)
    trainer.train(), trainer.save_model(), trainer.save_merged(tmp_path / "merged")
    expected = tiny.log_probs(trainer.model)
    for loaded in (
        PeftModel.from_pretrained(tiny.model("llama"), tmp_path),
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ):
        torch.testing.assert_close(tiny.log_probs(loaded), expected, atol=1e-4, rtol=0)
    assert json.loads((tmp_path / "merged/target.json").read_text())["format_version"] == saving.FORMAT_VERSION
