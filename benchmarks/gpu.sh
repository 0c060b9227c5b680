#!/usr/bin/env bash
# Every check and figure that needs a GPU, most important first. It needs the `dev` extra.
#
#   benchmarks/gpu.sh        Correctness, then step speed on random weights. No network, and at most ten minutes.
#   benchmarks/gpu.sh all    Then a vLLM engine if the `vllm` extra is installed, each launcher if there are two GPUs,
#                            and the manual's figures, which download models and take hours. Finished runs are kept in
#                            runs/results, so this can go on after an interruption. It rewrites the tables in docs/; the
#                            text around them names the hardware and sizes, and needs editing by hand.
#
# PPO names a folder made by: pip install --no-deps --target FOLDER trl==1.12.0
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
python -c "import torch; print(torch.__version__, torch.cuda.get_device_name())" || exit

failed=0
HF_HUB_OFFLINE=1 timeout 240 python -m pytest -q tests/on_device.py || failed=1
HF_HUB_OFFLINE=1 python benchmarks/offline.py --seconds $((580 - SECONDS)) || failed=1
[ "$1" = all ] || exit $failed

set -x
trap 'failed=1' ERR
installed() { python -c "import $1" 2>/dev/null || { echo "Not run: whatever needs $1"; false; }; }
if installed vllm; then
  python benchmarks/step.py disco_trl '{"model": "llama-1b", "tokens": 128, "steps": 6, "divergence": "js", "vllm": true}'
fi
if python -c "import torch; exit(torch.cuda.device_count() < 2)"; then
  for launcher in ddp fsdp2 $(installed deepspeed >&2 && echo zero2 zero3); do
    accelerate launch --config_file "examples/accelerate/$launcher.yaml" -m disco_trl train \
      --config examples/occupations.yaml --output_dir "runs/launch-$launcher" --overwrite
  done
else
  echo "Not run: the launchers, which need two GPUs"
fi
python benchmarks/speed.py ${PPO:+--ppo "$PPO"}
python benchmarks/published.py
python benchmarks/curves.py
python benchmarks/learning.py
[ -d runs/code-model ] || python examples/code_model.py
python benchmarks/seeds.py
python benchmarks/sampling.py
[ -z "$PPO" ] || python benchmarks/rlhf.py --ppo "$PPO" --model distilbert/distilgpt2 --tokens 64 --batch 64 --samples 16384
exit $failed
