# Are Harbor tasks in working order? A tiny random Qwen3 learns three small terminal tasks from their
# solutions, and is then rewarded by their tests, on a CPU. It needs no download.
run_dir: runs/harbor_smoke
steps: 3

model:
  path: tiny-random

data:
  train: harbor-examples

env:
  kind: harbor
  prompts: brief

# With no image, the tasks run on this machine's own programs.
sandbox:
  isolation: auto
  images: null
  timeout_seconds: 10
  max_output_bytes: 200

# Long enough that the model often gets a command right, and short enough that it often does not.
sft:
  source: scripted
  epochs: 64
  batch_size: 3
  optimizer: {lr: 1.0e-2}

rollout:
  group_size: 8
  groups_per_step: 3
  max_turns: 2
  context: 1024
  max_new_tokens: 96

optimizer:
  lr: 1.0e-4

checkpoint:
  every: 128
