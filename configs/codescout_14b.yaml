# CodeScout-14B (arXiv 2603.17829) on one 8×H100 node: four GPUs generate, four train.
extends: codescout_4b
run_dir: runs/codescout_14b
steps: 300

model:
  path: Qwen/Qwen3-14B
  yarn: {factor: 2.0, original_context: 32768}

rewards:
  - fn: multilevel_localization_f1_reward
  # The published run collapsed without this reward for using exactly four turns.
  - {fn: multiturn_reward, args: {minimal_turns: 4, maximal_turns: 4}}

# Weights, moments and gradient take most of each GPU, so the four share one row.
mesh:
  sequence: 4

trainer:
  remat: full

rollout:
  group_size: 4
  groups_per_step: 32
  max_turns: 4
  context: 50000
