# Repair with a test reward, after OpenPipe's ART recipe: Qwen3-32B with LoRA on one 8×H100 node. Four GPUs generate,
# four train. Make the tasks first:
#   codescout tasks check --tasks SWE-bench/SWE-smith:train --out data/swe_smith_checked.jsonl
run_dir: runs/swe_repair_32b
steps: 1100 # About one epoch of the 4,577 tasks that ART's filter kept.

model:
  path: Qwen/Qwen3-32B
  lora: {rank: 32, alpha: 32}
  template_args: {enable_thinking: false}

data:
  train: data/swe_smith_checked.jsonl
  holdout: 100

env:
  kind: repair
  prompt_turns: 40

rewards:
  - {fn: maintenance, weight: 0.2}
  - {fn: progress, weight: 0.3, args: {power: 1.33}}
  - {fn: resolved, weight: 0.5}

sandbox:
  isolation: auto
  timeout_seconds: 60
  memory_mb: 4096
  max_output_bytes: 10000

hardware: {device: h100, count: 8}

trainer:
  row_widths: 8

# The weights leave one GPU no room for a KV cache, so each server takes two.
engine:
  kind: sglang
  servers: 2
  tensor_parallel: 2
  first_gpu: 4

rollout:
  group_size: 4
  groups_per_step: 4
  max_staleness: 2
  max_turns: 40
  context: 32768
  max_new_tokens: 4096
  episode_timeout_seconds: 7200

loss:
  kind: grpo
  importance_cap: 2.0

optimizer:
  lr: 5.0e-6

checkpoint:
  every: 10

validation:
  every: 100
  sampling: {temperature: 0.7, top_k: 20, top_p: 0.8}
