# Teach Qwen3-0.6B to find the code for real issues, on one GPU of 16 GB such as Colab's T4. The
# tasks, the search tool and the warm start are those of cpu_real_issues.
extends: cpu_real_issues
run_dir: runs/quickstart_gpu
steps: 20

model:
  path: Qwen/Qwen3-0.6B
  template_args: {enable_thinking: false}
  lora:
    rank: 16
    alpha: 32
    targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

hardware: {device: t4, count: 1}

env:
  search_hits: 3

sft:
  scripted_tasks: 96
  batch_size: 4

rollout:
  groups_per_step: 4
  context: 2048
  max_new_tokens: 192
  max_issue_tokens: 384
  concurrency: 16

optimizer:
  lr: 4.0e-5

trainer:
  row_tokens: 4096
  row_widths: 2
  targets_per_token: 1
  remat: keep_attention

checkpoint:
  every: 5
  keep: 2
