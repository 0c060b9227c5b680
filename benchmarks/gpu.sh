#!/usr/bin/env bash
# Every check and figure that needs a GPU, most important first. Run it from the repository's root.
# Finished runs are kept in runs/results, so the script can be run again after an interruption. It rewrites the tables
# in docs/; the text around them names the hardware and sizes, and needs editing by hand.
# PPO names a folder made by: pip install --no-deps --target FOLDER trl==1.12.0
set -x
pytest tests/test_gpu.py
python benchmarks/speed.py ${PPO:+--ppo "$PPO"}
python benchmarks/published.py
python benchmarks/curves.py
[ -d runs/code-model ] || python examples/code_model.py
python benchmarks/seeds.py
python benchmarks/sampling.py
[ -z "$PPO" ] || python benchmarks/rlhf.py --ppo "$PPO" --model distilbert/distilgpt2 --tokens 64 --batch 64 --samples 16384
