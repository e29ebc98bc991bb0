# CodeScout-1.7B's warm start (arXiv 2603.17829): SFT on the episodes in which the 14B teacher was right at all three
# levels. The codescout_1_7b recipe goes on from this run's export. docs/sft.md has the three commands.
run_dir: runs/codescout_1_7b_rft

model:
  path: Qwen/Qwen3-1.7B
  template_args: {enable_thinking: false}

data:
  train: runs/teacher/step-300

sft:
  reward_part: multilevel_localization_f1_reward
  min_reward: 3.0
  epochs: 1
  batch_size: 8
  max_tokens: 32768
  optimizer:
    lr: 5.0e-5
    schedule: cosine
    warmup: 0.1

trainer:
  row_widths: 8

checkpoint:
  every: 100
  keep: 2
