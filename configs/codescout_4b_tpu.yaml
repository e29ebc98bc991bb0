# CodeScout-4B (arXiv 2603.17829) on a TPU v6e-8. The built-in engine samples on the same eight
# chips that train.
extends: codescout_4b
run_dir: runs/codescout_4b_tpu

hardware: {device: v6e, count: 8}

# Two chips share a row, which leaves room for the KV cache.
mesh:
  sequence: 2

trainer:
  remat: full

engine:
  kind: jax
  max_batch: 64
  cache_tokens: 393216

rollout:
  concurrency: 64
