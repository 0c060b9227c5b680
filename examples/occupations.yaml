model_name_or_path: distilbert/distilgpt2
output_dir: runs/occupations-cli
dataset_name: examples/occupations.csv
features:
  she: {type: keywords, words: [she, her]}
  he: {type: keywords, words: [he, him, his]}
moments: {she: 0.35, he: 0.35}
moments_by: occupation
max_completion_length: 6
max_steps: 96
