run_dir: runs/quickstart
steps: 20
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  freeze_embeddings: true
data:
  train:
    inject:
    - asyncio
    - email
    - http
    - multiprocessing
    - urllib
    - xml
    count: 96
  validation:
    inject:
    - concurrent
    - logging
    - unittest
    - wsgiref
    count: 32
env:
  prompts: brief
sandbox:
  max_output_bytes: 600
sft:
  source: scripted
  scripted_tasks: 24
  batch_size: 2
  optimizer:
    lr: 0.0003
rollout:
  group_size: 8
  groups_per_step: 2
  max_turns: 2
  context: 512
  max_new_tokens: 96
loss:
  kind: grpo
optimizer:
  lr: 2.0e-05
trainer:
  row_tokens: 1024
  row_widths: 4
  targets_per_token: 4
  remat: keep_matmuls
checkpoint:
  every: 12
  keep: 1
provenance:
  format: 1
  python: 3.11.7
  codescout-jax: 0.1.0
  jax: 0.10.2
  jaxlib: 0.10.2
  flax: 0.12.8
  optax: 0.2.9
  orbax-checkpoint: 0.12.13
  grain: 0.2.19
  transformers: 5.27.1
  numpy: 2.4.6
