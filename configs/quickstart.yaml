# Teach SmolLM2-135M to search real code, on two CPU cores. Bugs are injected into packages of Python's standard
# library; a scripted searcher gives a short warm start, and GRPO does the rest. Validation uses other packages.
run_dir: runs/quickstart
steps: 20

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  freeze_embeddings: true

data:
  train: {inject: [asyncio, email, http, multiprocessing, urllib, xml], count: 96}
  validation: {inject: [concurrent, logging, unittest, wsgiref], count: 32}

env:
  prompts: brief

sandbox:
  isolation: auto
  max_output_bytes: 600

sft:
  source: scripted
  scripted_tasks: 24
  batch_size: 2
  optimizer: {lr: 3.0e-4}

rollout:
  group_size: 8
  groups_per_step: 2
  max_turns: 2
  context: 512
  max_new_tokens: 96

loss:
  kind: grpo

optimizer:
  lr: 2.0e-5

trainer:
  row_tokens: 1024
  row_widths: 4
  targets_per_token: 4
  remat: keep_matmuls

checkpoint:
  every: 12
  keep: 1
