#!/usr/bin/env bash
# Every check and figure that needs a GPU, most important first. Run it from the repository's root.
# Finished learning runs are kept in runs/results, so the script can be run again after an interruption.
# PPO names a folder made by: pip install --no-deps --target FOLDER trl==1.12.0
set -x
pytest tests/test_gpu.py
python benchmarks/speed.py --batch 256 --steps 30 --prompt_tokens -1 --group 256 ${PPO:+--ppo "$PPO"}
python benchmarks/speed.py --batch 256 --steps 30
python benchmarks/published.py
python benchmarks/curves.py
python benchmarks/speed.py --model llama-1b --tokenizer HuggingFaceTB/SmolLM2-135M --tokens 128 --steps 8
python benchmarks/speed.py --model llama-7b --tokenizer HuggingFaceTB/SmolLM2-135M --tokens 256 --batch 16 --steps 4 \
    --four_bit --checkpointing --trainers disco_trl grpo
python benchmarks/sampling.py
[ -z "$PPO" ] || python benchmarks/rlhf.py --ppo "$PPO" --model distilbert/distilgpt2 --tokens 64 --batch 64 --samples 16384
