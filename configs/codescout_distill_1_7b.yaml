# On-policy distillation of CodeScout-4B into Qwen3-1.7B, with no task reward, on one 8×H100 node. It has not been trained.
# A teacher sees every token, so a task needs fewer episodes than GRPO gives it.
extends: codescout_1_7b
run_dir: runs/codescout_distill_1_7b

model:
  path: Qwen/Qwen3-1.7B

distill:
  teacher: OpenHands/CodeScout-4B

rollout:
  group_size: 4
  groups_per_step: 16

loss:
  kind: grpo
  average: tokens

optimizer:
  lr: 1.0e-5
