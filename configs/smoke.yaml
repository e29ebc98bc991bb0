# Is everything in working order? A tiny random Qwen3, no download, SFT and then RL in a real sandbox.
run_dir: runs/smoke
steps: 3

model:
  path: tiny-random

data:
  train: {inject: [email], count: 16}
  validation: {inject: [logging], count: 4}

env:
  prompts: brief

# A model this small finds nothing. The turn reward tells its episodes apart, so RL has a gradient.
rewards:
  - fn: multilevel_localization_f1_reward
  - {fn: multiturn_reward, args: {minimal_turns: 2, maximal_turns: 2}}

sft:
  source: scripted
  epochs: 8
  batch_size: 4
  optimizer: {lr: 1.0e-2}

sandbox:
  isolation: auto

rollout:
  group_size: 8
  groups_per_step: 2
  max_turns: 3
  context: 1280
  max_new_tokens: 160

optimizer:
  lr: 1.0e-4

checkpoint:
  every: 16
