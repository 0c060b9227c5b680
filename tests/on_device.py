"""The paths that only a GPU takes, against the CPU. `test_device.py` runs this, since the stand-in needs a process."""

import copy
import gc
import os
import warnings
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch

REAL = torch.cuda.is_available()
if not REAL:
    import second_device

import tiny  # noqa: E402
from accelerate import Accelerator, dispatch_model  # noqa: E402
from accelerate.state import AcceleratorState  # noqa: E402
from peft import LoraConfig, get_peft_model  # noqa: E402
from tiny import HAS, A, B, C, D  # noqa: E402
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig  # noqa: E402

from disco_trl import QRS, SMC, DistributionalTrainer, Prompted, Target, Twist, audit, grpo, ppo, ppo_loop, scorers  # noqa: E402
from disco_trl.devices import with_defaults  # noqa: E402
from disco_trl.learning import collector  # noqa: E402
from disco_trl.learning.controllers.guard import Guard  # noqa: E402
from disco_trl.lm.model import unpadded  # noqa: E402
from disco_trl.lm.network import ShortcutWarning  # noqa: E402

DEVICE = torch.device("cuda" if REAL else "sim", 0)
GPU = torch.get_device_module(DEVICE)
DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Per sequence: a few units in the last place, on log-probabilities near -5.
ERROR = {"no": 1e-4, "bf16": 0.04, "fp16": 0.005}
# Of how far training moved the model. In fewer bits, a few draws fall on the other side of a boundary.
SHARE = {"no": 0.01, "bf16": 0.4, "fp16": 0.4}
PROMPTS = [(A,), (B, C, D)] * 4

pytestmark = [pytest.mark.filterwarnings("error::disco_trl.lm.network.ShortcutWarning")]
pytestmark += [] if REAL else [pytest.mark.usefixtures("short_study")]
counted = pytest.mark.skipif(REAL, reason="reads the stand-in's counts")
two_devices = pytest.mark.skipif(GPU.device_count() < 2, reason="needs two devices")


def start_afresh(use_cpu=False):
    AcceleratorState._reset_state(True)
    os.environ.update(ACCELERATE_MIXED_PRECISION="no", ACCELERATE_TORCH_DEVICE="cpu" if use_cpu else str(DEVICE))


@pytest.fixture(autouse=True)
def fresh_accelerator():
    start_afresh()


def small(kind="gpt2", **settings):
    """One layer, since every kernel on the stand-in goes through Python."""
    return tiny.model(kind, **{"n_layer" if kind == "gpt2" else "num_hidden_layers": 1, **settings})


def with_lora(network, **settings):
    torch.manual_seed(1)
    layers = ["c_attn"] if network.config.model_type == "gpt2" else ["q_proj", "v_proj"]
    conv = network.config.model_type == "gpt2"
    return get_peft_model(network, LoraConfig(r=2, target_modules=layers, fan_in_fan_out=conv, **settings))


def draw(lm, prompts=PROMPTS, seed=0):
    return lm.sample(prompts, lm.uniforms(len(prompts), seed))


def on_host(network):
    """Without the autocast that Accelerate wraps its `forward` in."""
    wrappers = {name: vars(network).pop(name) for name in ("forward", "_original_forward") if name in vars(network)}
    host = copy.deepcopy(network).cpu().float()
    vars(network).update(wrappers)
    return host


def error(drawn, host, prompts=PROMPTS):
    pairs = zip(prompts, unpadded(drawn.ids, drawn.lengths), strict=True)
    with torch.no_grad():
        return float((drawn.log_probs.sum(1) - torch.stack([tiny.log_prob(host, *p) for p in pairs])).abs().mean())


def train(folder, network, precision="no", use_cpu=False, resume=None, **settings):
    start_afresh(use_cpu)
    run = {"features": HAS, "moments": {"b": 0.7}, "max_steps": 4, "fit_samples": 256, "max_fit_samples": 256}
    run |= {"per_device_train_batch_size": 32, "learning_rate": 5e-3, "adam_epsilon": 1e-3, "logging_steps": 1}
    run |= {"bf16": precision == "bf16", "fp16": precision == "fp16", "use_cpu": use_cpu}
    trainer = tiny.trainer(folder, network, ["a", "b c d"], **run | settings)
    trainer.train(resume)
    return trainer


def distance(first, second):
    """The root mean square of their log-ratio, over some completions."""
    space = tiny.ALL[::13]
    first, second = (tiny.log_probs(on_host(network), (A,), space) for network in (first, second))
    return float((first - second).square().mean().sqrt())


@counted
def test_the_stand_in_keeps_cudas_rules():
    host = torch.arange(6.0).view(2, 3)
    x = host.to(DEVICE)
    for broken in (lambda: x + host, lambda: x + x.to("sim:1"), lambda: host[x[0].long()[:1]], x.numpy):
        with pytest.raises((RuntimeError, TypeError)):
            broken()
    with torch.autocast("sim", torch.bfloat16):
        assert (x @ x.T).dtype == torch.bfloat16 and (x @ x.T).sum().dtype == torch.float32
    graph, weight = GPU.CUDAGraph(), x + 1
    with GPU.graph(graph):
        y = x * weight
        with pytest.raises(RuntimeError, match="capturing"):
            y.sum().item()
    x.fill_(2)
    graph.replay()
    assert y.tolist() == (2 * host + 2).tolist()
    del weight
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()
    with second_device.counting() as counts:
        x[x > 0].sum().item(), x.cpu()
    assert counts.waits.total() == 3


MODELS = {
    "all weights": small,
    "merged": lambda: with_lora(small("llama")),
    "unmerged": lambda: with_lora(small(), lora_bias=True),
}


@pytest.fixture(scope="module")
def cpu_runs(tmp_path_factory):
    return {name: train(tmp_path_factory.mktemp("cpu"), make(), use_cpu=True).model for name, make in MODELS.items()}


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("weights", MODELS)
def test_training_matches_the_cpu_and_graphs_follow_the_weights(tmp_path, cpu_runs, weights, precision):
    trainer = train(tmp_path, MODELS[weights](), precision)
    policy, start = trainer.policy, MODELS[weights]()
    assert policy.shortcuts.static and policy._static.captures and policy.shortcuts.merge == (weights == "merged")
    assert error(draw(policy), on_host(trainer.model)) < ERROR[precision]
    assert error(draw(trainer.target.reference), start) < ERROR[precision]
    assert distance(trainer.model, cpu_runs[weights]) < SHARE[precision] * distance(start, cpu_runs[weights])


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, precision):
    settings = {"save_strategy": "steps", "save_steps": 2, "max_steps": 3, "learning_rate": None}
    whole = train(tmp_path, MODELS["unmerged"](), precision, **settings)
    resumed = train(tmp_path / "again", MODELS["unmerged"](), precision, resume=tmp_path / "checkpoint-2", **settings)
    assert distance(whole.model, resumed.model) <= REAL * ERROR[precision]


def trainer_front(folder, device, precision):
    judge = small(seed=2, auto=AutoModelForSequenceClassification, num_labels=1)
    sizes = {"per_device_train_batch_size": 32, "total_episodes": 64, "num_ppo_epochs": 2, "response_length": 3}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "num_sample_generations": 0, "adam_epsilon": 1.0}
    place = {"use_cpu": device == "cpu", "bf16": precision == "bf16", "fp16": precision == "fp16"}
    config = ppo.PPOConfig(str(folder), **sizes, **quiet, **place, learning_rate=0.02, kl_coef=0.5)
    rows = [{"input_ids": list(prompt)} for prompt in PROMPTS] * 4
    trainer = ppo.PPOTrainer(config, tiny.tokenizer(), small(), None, judge, rows)
    trainer.train()
    return trainer.model


def loop_front(folder, device, precision):
    place = {"cpu": device == "cpu", "mixed_precision": precision}
    config = ppo_loop.PPOConfig(batch_size=32, mini_batch_size=32, ppo_epochs=1, accelerator_kwargs=place)
    network = small()
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    trainer = ppo_loop.PPOTrainer(config, network, None, tiny.tokenizer(), optimizer=optimizer)
    queries = [torch.tensor(prompt, device=trainer.current_device) for prompt in PROMPTS * 4]
    for _ in range(3):
        responses = trainer.generate(queries, return_prompt=False, do_sample=True, max_new_tokens=3)
        trainer.step(queries, responses, [(response == B).sum().float() for response in responses])
    assert error(draw(trainer._policy.variant(max_new_tokens=3)), on_host(network)) < ERROR[precision]
    return network


def grpo_front(folder, device, precision):
    place = {"use_cpu": device == "cpu", "bf16": precision == "bf16", "fp16": precision == "fp16"}
    run = {"max_steps": 2, "per_device_train_batch_size": 32, "learning_rate": 0.02, "adam_epsilon": 1.0}
    config = grpo.GRPOConfig(str(folder), max_completion_length=3, save_strategy="no", **run, **place)
    trainer = grpo.GRPOTrainer(small(), HAS["b"], config, [{"prompt": "a"}] * 4, None, tiny.tokenizer())
    trainer.train()
    return trainer.model


def listed_answers(folder, device, precision):
    rows = [{"prompt": "a", "want": [0.9, 0.1]}, {"prompt": "b c", "want": [0.2, 0.8]}]
    declared = {"features": {"answer": scorers.Choice(["a", "b c"])}, "moment_columns": {"answer": "want"}}
    place = {"use_cpu": device == "cpu", "bf16": precision == "bf16", "fp16": precision == "fp16"}
    trainer = tiny.trainer(
        folder, small(), rows, **declared, **place, max_steps=3, learning_rate=0.02, adam_epsilon=1.0
    )
    trainer.train()
    return trainer.model


@pytest.mark.parametrize("front", [trainer_front, loop_front, grpo_front, listed_answers])
def test_the_fronts_match_the_cpu(tmp_path, front):
    start_afresh(use_cpu=True)
    expected = front(tmp_path, "cpu", "no")
    for precision in DTYPES:
        start_afresh()
        found = front(tmp_path, DEVICE, precision)
        assert found.device == DEVICE
        assert distance(found, expected) < SHARE[precision] * distance(small(), expected)


def test_fits_samples_and_audits_match_the_cpu():
    def results(device, dtype):
        network, other = small().to(device, dtype), small(seed=1).to(device, dtype)
        target = Target(network, tiny.tokenizer(), features=HAS, moments={"b": 0.6}, max_completion_length=3)
        target.fit(num_samples=512, max_samples=512)
        rows = audit(other, target=target, num_samples=256, max_samples=256)
        texts = QRS(target).sample(64, acceptance_rate=0.5).completions
        return target.lambdas["b"], [row["value"] for row in rows], sum("b" in text for text in texts) / 64

    expected = results("cpu", torch.float32)
    for precision, dtype in DTYPES.items():
        found, margin = results(DEVICE, dtype), 1e-3 if precision == "no" else 0.05
        assert found[0] == pytest.approx(expected[0], abs=margin)
        assert found[1] == pytest.approx(expected[1], abs=margin, rel=margin)
        assert found[2] == pytest.approx(expected[2], abs=3 * margin)


STEERED = {
    "grammar": lambda: (scorers.Grammar(" (a|b)( c)?"), None),
    "twist": lambda: (HAS["b"], Twist(rounds=1, samples=128)),
    "prompts": lambda: (HAS["b"], Prompted(["b", "c b"], pilot_samples=64)),
}


@pytest.mark.parametrize(("kind", "precision"), [("grammar", "fp16"), ("twist", "bf16"), ("prompts", "no")])
def test_steered_particles_find_the_normaliser(kind, precision):
    (constraint, proposal), network = STEERED[kind](), small().to(DEVICE, DTYPES[precision])
    target = Target(network, tiny.tokenizer(), constraints=constraint, max_completion_length=3)
    exact = (tiny.log_probs(small(), (A,)) + target.score(target.given(["a"], tiny.ALL))).logsumexp(0)
    (found,) = SMC(target, proposal).diagnose("a", 512, seed=0)
    assert found["log_z"] == pytest.approx(float(exact), abs=4 * found["log_z_se"] + ERROR[precision])


def test_a_local_judge_matches_the_cpu():
    words = tiny.tokenizer()

    def labels(device):
        judge = scorers.Judge(small(spread=0.5), "c?", [*"abcd"], "?", max_tokens=1, tokenizer=words, device=device)
        return judge(completions=[f" {' '.join(word * size)} " for word in "abc" for size in (1, 9)])

    assert labels(None) == labels("cpu")


@pytest.mark.skipif(not (REAL or os.environ.get("WHOLE_RUNS")), reason="slow on the stand-in; set WHOLE_RUNS=1")
@pytest.mark.parametrize("precision", DTYPES)
def test_a_whole_run_lands_on_its_goal(tmp_path, precision):
    settings = {"features": HAS, "moments": {"b": 0.8}, "max_steps": 64, "use_cpu": False}
    trainer = tiny.trainer(tmp_path, small(), **settings, bf16=precision == "bf16", fp16=precision == "fp16")
    trainer.train()
    assert tiny.log_probs(on_host(trainer.model)).exp() @ tiny.has(tiny.B) == pytest.approx(0.8, abs=0.04)


@two_devices
@pytest.mark.parametrize("weights", ["all weights", "merged"])
def test_a_model_on_two_devices_trains_as_on_the_cpu(tmp_path, weights):
    def make(split):
        network = small("llama")
        if split:
            first, second = str(DEVICE), f"{DEVICE.type}:1"
            places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb"], first)
            dispatch_model(network, places | dict.fromkeys(["model.layers.0", "model.norm", "lm_head"], second))
        return with_lora(network) if weights == "merged" else network

    expected, trainer = train(tmp_path, make(False), use_cpu=True).model, train(tmp_path, make(True))
    assert trainer.policy.shortcuts.head and trainer.model.lm_head.weight.device.index == 1
    pairs = list(zip(trainer.model.parameters(), expected.parameters(), make(False).parameters(), strict=True))
    moved = max((after - before).abs().max() for _, after, before in pairs)
    assert max((found.cpu() - after).abs().max() for found, after, _ in pairs) < 0.01 * moved


def test_a_graph_does_not_outlive_the_models_state():
    network = with_lora(small(), init_lora_weights=False).to(DEVICE)
    lm, host = tiny.language_model(network), on_host(network)
    assert error(draw(lm), host) < 1e-4
    for merge in (True, False):
        lm.use(replace(lm.shortcuts, merge=merge))
        draw(lm)
        with network.disable_adapter():
            assert error(draw(lm), small()) < 1e-4
        network.cpu().to(DEVICE)
        assert error(draw(lm), host) < 1e-4
    network.merge_adapter()
    assert error(draw(lm), host) < 1e-4
    assert error(draw(tiny.language_model(Accelerator(mixed_precision="bf16").prepare(network))), host) < ERROR["bf16"]


def test_mixed_prompt_lengths_reuse_their_graphs():
    lm = tiny.language_model(small(n_positions=256).to(DEVICE), chunk_samples=8)
    batches = [[(A,) * longest] * 8 + [(B,) * 40] * 8 + [(C,)] * 7 for longest in (200, 180, 193, 170)]
    draw(lm, batches[0])
    captures = lm._static.captures
    for prompts in batches[1:]:
        drawn = draw(lm, prompts)
    assert lm._static.captures == captures and error(drawn, small(n_positions=256), prompts) < 1e-4


@pytest.mark.parametrize("late", [False, True])
def test_a_model_that_cannot_be_captured_says_so_and_decodes_without_a_graph(late):
    network = small().to(DEVICE)
    lm = tiny.language_model(network) if late else None
    network.transformer.ln_f.register_forward_hook(lambda module, inputs, states: states * bool(states.any()))
    with pytest.warns(ShortcutWarning, match="cannot be replayed"):
        drawn = draw(lm or tiny.language_model(network))
    assert error(drawn, small()) < 1e-4 and not GPU.get_sync_debug_mode()


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_graph_that_goes_wrong_in_training_is_dropped_before_its_samples_are_used(tmp_path, monkeypatch, precision):
    sound = train(tmp_path, small(), precision, max_steps=2)
    begin = type(sound)._begin

    def begin_and_break(trainer):
        begin(trainer)
        monkeypatch.setattr(GPU.CUDAGraph, "replay", lambda graph: None)

    monkeypatch.setattr(type(sound), "_begin", begin_and_break)
    with pytest.warns(ShortcutWarning, match="without the shortcut static"):
        broken = train(tmp_path, small(), precision, max_steps=2)
    assert not broken.policy.shortcuts.static and broken.policy.shortcuts.cache
    assert distance(broken.model, sound.model) < SHARE[precision] * distance(small(), sound.model)


def test_a_rollback_gets_past_the_gradient_scaler(tmp_path, monkeypatch):
    update = Guard.update
    monkeypatch.setattr(Guard, "update", lambda *given: "it was told so" if given[2] == 2 else update(*given))
    with pytest.warns(UserWarning, match="back at its last good weights"):
        trainer = train(tmp_path, small(), "fp16", max_steps=3, warm_start=False, weight_decay=0.1)
    assert trainer.state.global_step == 3 and distance(trainer.model, small()) < 1e-6


def test_a_loaded_scorer_goes_to_the_device():
    judge = small(auto=AutoModelForSequenceClassification, num_labels=1, pad_token_id=0)
    with torch.no_grad():
        expected = judge(torch.tensor([[A, B]])).logits.item()
    assert scorers.RewardModel(judge, tiny.tokenizer())(["a"], [" b"]) == pytest.approx([expected], abs=1e-4)
    assert judge.device == DEVICE


def test_a_half_precision_checkpoint_is_widened_only_to_be_trained(tmp_path):
    small().bfloat16().save_pretrained(tmp_path), tiny.tokenizer().save_pretrained(tmp_path)
    judge = small(auto=AutoModelForSequenceClassification, num_labels=1).bfloat16()
    judge.save_pretrained(tmp_path / "judge")
    base = Target(str(tmp_path), features=HAS).reference.network.base
    assert (base.dtype, base.device) == (torch.bfloat16, DEVICE)
    for device, dtype in ((None, torch.bfloat16), ("cpu", torch.float32)):
        scorer = scorers.RewardModel(tmp_path / "judge", tiny.tokenizer(), device=device)
        scorer(["a"], [" b"])
        assert (scorer._network.dtype, scorer._network.device) == (dtype, torch.device(device or DEVICE))
    lora = partial(LoraConfig, fan_in_fan_out=True)
    cases = [(lora(), None, torch.bfloat16), (lora(), False, torch.float32), (lora(bias="all"), None, torch.float32)]
    for adapter, bf16, dtype in [*cases, (None, None, torch.float32)]:
        arguments = {"peft_config": adapter}
        settings = {"constraints": [HAS["a"]], "use_cpu": False, "bf16": bf16}
        assert tiny.trainer(tmp_path / "run", str(tmp_path), None, arguments, **settings).model.dtype == dtype
    options = with_defaults({"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}, small().config, False)
    assert options["dtype"] == options["quantization_config"].bnb_4bit_compute_dtype == torch.bfloat16


@counted
@pytest.mark.parametrize(("weights", "precision"), [("all weights", None), ("lora", torch.bfloat16)])
def test_the_planners_arithmetic_bounds_what_is_allocated(weights, precision):
    network = tiny.model("llama", vocab_size=300, num_hidden_layers=4)
    network.set_attn_implementation("eager")
    network = get_peft_model(network, LoraConfig(r=2, target_modules="all-linear")) if weights == "lora" else network
    lm = tiny.language_model(network.to(DEVICE), 4, precision, stop_ids=())
    prompts, sizes = [(first, *[A] * 27) for first in range(32)], lm.memory.sizes
    drawn = draw(lm, prompts)

    def backward():
        with lm.differentiable():
            (chunk,) = lm.chunks(prompts, drawn.ids, drawn.lengths, backward=True)
            lm.differentiate(chunk, drawn.ids, None, None)[0].sum().backward()

    def peak(work):
        lm.plan()
        before = GPU.memory_allocated()
        with second_device.counting() as counts:
            work()
        return counts.peak - before

    found = {"decoding": peak(lambda: lm.decode(prompts, lm.uniforms(32))) / (32 * sizes.row(28, 32, 1))}
    found["scoring"] = peak(lambda: lm.score(prompts, drawn.ids, drawn.lengths)) / lm.pass_bytes(prompts, drawn.ids)
    found["backward"] = peak(backward) / lm.pass_bytes(prompts, drawn.ids, backward=True)
    lm.network.enable_checkpointing()
    found["checkpointed"] = peak(backward) / (32 * 32 * (sizes.token(32, True, True) + sizes.logits))
    assert all(0.3 < share <= 1 for share in found.values()), found


@counted
def test_a_short_device_is_planned_for_and_one_that_runs_out_is_retried(tmp_path, monkeypatch):
    wide = partial(small, n_inner=8192)  # So that its activations outweigh the critic's, as a real model's do.

    def run():
        settings = {"max_steps": 1, "max_completion_length": 6, "warm_start": False, "moments": None, "features": None}
        settings |= {"eos_token_id": [], "fit_samples": 32, "max_fit_samples": 32}
        return train(tmp_path, with_lora(wide()), **settings, constraints=[HAS["b"]])

    expected = run().model
    gc.collect()
    with second_device.limited(6_000_000), warnings.catch_warnings():
        warnings.filterwarnings("error", "The device ran out")
        planned = run()
    plan = planned.memory_plan()
    assert plan["samples_decoded_at_once"] < 32 and plan["tokens_per_backward_pass"] < 32
    monkeypatch.setattr(GPU, "mem_get_info", lambda device: (80 << 30,) * 2)
    gc.collect()
    with second_device.limited(6_000_000), pytest.warns(UserWarning, match="ran out of memory"):
        retried = run()
    assert max(distance(found.model, expected) for found in (planned, retried)) < 0.01 * distance(wide(), expected)


@counted
def test_tokens_are_drawn_inside_the_graph():
    def launches(tokens):
        lm = tiny.language_model(with_lora(small()).to(DEVICE), tokens, stop_ids=())
        lm.decode(PROMPTS, lm.uniforms(8), slopes=True)
        with second_device.counting() as counts:
            lm.decode(PROMPTS, lm.uniforms(8), slopes=True)
        return counts.kernels

    assert launches(8) - launches(4) <= 4 * 10


@counted
def test_a_step_of_24_tokens_stays_on_the_device_and_scores_while_it_works(tmp_path, monkeypatch):
    steps, end_step, survey, surveyed, overlapped = [], DistributionalTrainer._end_step, collector.survey, [], []
    with second_device.counting("disco_trl") as counts:

        def count(trainer):
            end_step(trainer)
            steps.append((counts.captures, counts.waits.copy(), counts.bytes.total()))

        def has_b(**columns):
            overlapped.extend([surveyed.pop() == counts.waits.total()] if surveyed else [])
            return HAS["b"](**columns)

        monkeypatch.setattr(DistributionalTrainer, "_end_step", count)
        monkeypatch.setattr(collector, "survey", lambda *given: surveyed.append(counts.waits.total()) or survey(*given))
        settings = {"max_completion_length": 24, "eos_token_id": [], "warm_start": False, "logging_steps": 3}
        settings |= {"per_device_train_batch_size": 256, "learning_rate": None, "max_steps": 3}
        network = with_lora(small(vocab_size=40, n_layer=2))
        trainer = train(tmp_path, network, "bf16", **settings, features={"b": has_b})
    assert trainer.state.log_history[0]["guide"] > 0 and overlapped == [True] * 3
    for before, after in pairwise(steps):
        assert after[0] == before[0] and (after[1] - before[1]).total() <= 25, after[1] - before[1]
        assert after[2] - before[2] < 256 * 24 * 64  # A few numbers for each token: no states, and no options.
