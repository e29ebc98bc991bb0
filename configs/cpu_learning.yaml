# Does GRPO learn? It trains on Python's standard library, and is scored on packages that this project installs.
# `python -m benchmarks.learning` runs it with its control.
run_dir: runs/cpu_learning
steps: 30

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  freeze_embeddings: true

data:
  # collections and logging bring bugs in `__init__.py`, a name that the model miscopies unless it has practised it.
  train: {inject: [asyncio, collections, email, http, logging, multiprocessing, urllib, xml], count: 128}
  validation: {inject: [anyio, dateutil, markdown, PIL, psutil, pydantic, tqdm, treescope], count: 120}

env:
  prompts: brief

sandbox:
  max_output_bytes: 600

engine:
  max_batch: 32

sft:
  source: scripted
  scripted_tasks: 16  # 20 already score 2.6, which leaves GRPO little to show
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
  every: 20
  keep: null
