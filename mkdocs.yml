site_name: disco_trl
theme:
  name: material
  font: false
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true}}]
validation: {anchors: warn, omitted_files: warn}
nav:
  - Quick start: index.md
  - Concepts: concepts.md
  - Reading a run: reading-a-run.md
  - Jobs:
      - Bias across groups: bias.md
      - Shares of answers: shares.md
      - Balanced synthetic data: balanced-data.md
      - Judges and hosted models: judges.md
      - Schemas and grammars: schemas.md
      - Rare behaviours: rare.md
      - RLHF: rlhf.md
      - Verifiers: verifiers.md
      - Move from GRPOTrainer: grpo.md
      - Move from PPOTrainer: migration.md
  - Declaring a target:
      - Scorers: scorers.md
      - Constraints: constraints.md
      - Moments: moments.md
      - Corpora: corpora.md
  - Running:
      - Sample from the target: sampling.md
      - Audits and verdicts: audits.md
      - Choose a divergence: divergences.md
      - Large models: large-models.md
      - Save, resume and publish: hub.md
      - Command line: command-line.md
  - Reference:
      - Settings: settings.md
      - API: api.md
      - Logged metrics: metrics.md
      - Limits: limits.md
      - Troubleshooting: troubleshooting.md
      - Speed: speed.md
      - Benchmarks: benchmarks.md
      - Learning beside baselines: learning.md
      - The method: method.md
      - Architecture: architecture.md
exclude_docs: |
  *.py
  __pycache__/
