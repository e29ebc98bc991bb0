# CodeScout's run on Qwen3.5-4B with LoRA, on one GPU of 80 GB. It has not been trained.
extends: codescout_4b_one_gpu
run_dir: runs/codescout_qwen3_5_4b_one_gpu

model:
  path: Qwen/Qwen3.5-4B
  lora:
    targets: [q_proj, k_proj, v_proj, o_proj, in_proj_qkv, in_proj_z, out_proj, gate_proj, up_proj, down_proj]
