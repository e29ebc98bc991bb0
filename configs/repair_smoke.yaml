# Is repair in working order? A tiny random Qwen3 mends bugs in toolz and is rewarded by toolz's own tests, on a CPU.
# It needs no model download, only `pip install toolz`.
run_dir: runs/repair_smoke
steps: 3

model:
  path: tiny-random

# The one kind of bug that the scripted agent can mend.
data:
  train: {inject: [toolz], count: 2, find_tests: true, symptom: NameError}

env:
  kind: repair
  prompts: brief

sandbox:
  isolation: auto
  timeout_seconds: 10
  max_output_bytes: 200

# Long enough that the model often gets the command right, and short enough that it often does not.
sft:
  source: scripted
  epochs: 48
  batch_size: 2
  optimizer: {lr: 1.0e-2}

rollout:
  group_size: 8
  groups_per_step: 2
  max_turns: 2
  context: 1280
  max_new_tokens: 128

optimizer:
  lr: 1.0e-4

checkpoint:
  every: 64
