# CodeScout's run on Qwen3.5-4B, on one 8×H100 node: four GPUs generate, four train. It has not been trained.
extends: codescout_4b
run_dir: runs/codescout_qwen3_5_4b

model:
  path: Qwen/Qwen3.5-4B
  template_args: {enable_thinking: false}

trainer:
  row_widths: 4
