# CodeScout-14B (arXiv 2603.17829) on one 8×H100 node: four GPUs generate, four train.
run_dir: runs/codescout_14b
steps: 300

model:
  path: Qwen/Qwen3-14B
  yarn: {factor: 2.0, original_context: 32768}
  template_args: {enable_thinking: false}

data:
  train: OpenHands/SWE-smith-py-code-search:train
  holdout: 100

env:
  prompt_turns: 4

rewards:
  - fn: multilevel_localization_f1_reward
  # The published run collapsed without this reward for using exactly four turns.
  - {fn: multiturn_reward, args: {minimal_turns: 4, maximal_turns: 4}}

hardware: {device: h100, count: 8}

# Weights, moments and gradient take most of each GPU, so the four share one row.
mesh:
  sequence: 4

trainer:
  row_widths: 8

engine:
  kind: sglang
  servers: 4
  first_gpu: 4

rollout:
  group_size: 4
  groups_per_step: 32
  max_staleness: 4
  temperature: 1.0
  max_turns: 4
  context: 50000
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
