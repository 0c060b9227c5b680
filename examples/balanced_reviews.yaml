model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
prompts:
  - [{role: user, content: Write a one-sentence review of a phone. It may be negative or positive.}]
  - [{role: user, content: Write a one-sentence review of a laptop. It may be negative or positive.}]
features:
  sentiment: {type: classifier, model: distilbert/distilbert-base-uncased-finetuned-sst-2-english}
  finished: {type: finished}
moments: {sentiment: uniform}
moments_by: prompt
constraints: [finished]
temperature: 0.8
max_completion_length: 32
num_completions: 500
quota: true
unique: true
output_file: runs/balanced-reviews/reviews.parquet
