# Does GRPO learn? It trains on Python's standard library, and is scored on packages that this
# project installs. `python -m benchmarks.learning` runs it with its control.
extends: quickstart
run_dir: runs/cpu_learning
steps: 30

data:
  # collections and logging bring bugs in `__init__.py`, a name that the model must practise to copy.
  train:
    inject: [asyncio, collections, email, http, logging, multiprocessing, urllib, xml]
    count: 128
  validation:
    inject: [anyio, dateutil, markdown, PIL, psutil, pydantic, tqdm, treescope]
    count: 120

engine:
  max_batch: 32

sft:
  scripted_tasks: 16  # 20 already score 2.6, which leaves GRPO little to show

checkpoint:
  every: 20
  keep: null
