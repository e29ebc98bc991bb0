# CodeScout-4B (arXiv 2603.17829) on one 8×H100 node: four GPUs generate, four train.
run_dir: runs/codescout_4b
steps: 200

model:
  path: Qwen/Qwen3-4B-Instruct-2507
  template_args: {enable_thinking: false}

data:
  train: OpenHands/SWE-smith-py-code-search:train
  holdout: 100

env:
  prompt_turns: 4

rewards:
  - fn: multilevel_localization_f1_reward

hardware: {device: h100, count: 8}

trainer:
  row_widths: 8
  remat: keep_attention

engine:
  kind: sglang
  servers: 4
  first_gpu: 4

sandbox:
  isolation: auto

rollout:
  group_size: 8
  groups_per_step: 8
  max_staleness: 4
  temperature: 1.0
  max_turns: 6
  context: 40960
  max_new_tokens: 8192

loss:
  kind: gspo
  clip_low: 3.0e-4
  clip_high: 4.0e-4

optimizer:
  lr: 1.0e-6
  weight_decay: 0.01
  clip_norm: 1.0

checkpoint:
  every: 10

validation:
  every: 20
  sampling: {temperature: 0.7, top_k: 20, top_p: 0.8}
