# The OpenThoughts-Agent SFT recipe, on any number of devices. Give it your conversations:
#   codescout train --config openthoughts_sft_4b data.train=rows.parquet data.validation=held_out.parquet
# 1,000 rows make 77 updates. To take them from a larger pool, add sft.rows=indices.json.
run_dir: runs/openthoughts_sft_4b

model:
  path: Qwen/Qwen3-4B
  revision: 1cfa9a7208912126459214e8b04321603b3df60c

data:
  train: null
  validation: null

sft:
  epochs: 7
  batch_size: 96
  shuffle: false
  max_tokens: 32768
  history: verbatim
  optimizer:
    lr: 4.0e-5
    schedule: cosine
    warmup: 0.1
    beta1: 0.9
    beta2: 0.98
    eps: 1.0e-8
    weight_decay: 0.0
    clip_norm: 1.0e-4

hardware: {device: h100, count: 8}

trainer:
  row_widths: 8
  remat: keep_attention

checkpoint:
  every: 11
  keep: 2

validation:
  every: 11
