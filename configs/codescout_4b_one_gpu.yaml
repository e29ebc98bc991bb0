# CodeScout-4B's run (arXiv 2603.17829) with LoRA, on one GPU of 80 GB. The built-in engine samples
# on the GPU that trains, and its KV cache takes the memory that training leaves.
extends: codescout_4b
run_dir: runs/codescout_4b_one_gpu

model:
  lora:
    rank: 32
    alpha: 32
    targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

hardware: {device: h100, count: 1}

trainer:
  row_widths: 4
  remat: full

engine:
  kind: jax
  max_batch: 32

rollout:
  # Sampling and training share the GPU, so running ahead would only make episodes stale.
  max_staleness: 0
  concurrency: 32

optimizer:
  lr: 1.0e-5  # Adapters want about ten times the rate of full training (Schulman et al., 2025).

# An adapter is small, and a rented machine can be taken away.
checkpoint:
  every: 2
