# Does my agent reach a weight update? A tiny random Qwen3 waits for calls and reports (docs/proxy.md).
run_dir: runs/external_smoke
steps: 2

model:
  path: tiny-random

env:
  kind: external

rollout:
  group_size: 2
  groups_per_step: 1
  max_staleness: 8
  context: 32768  # this model reads one byte a token
  max_new_tokens: 48

loss:
  kind: grpo
  importance_cap: 2.0

optimizer:
  lr: 1.0e-3

checkpoint:
  every: 1
