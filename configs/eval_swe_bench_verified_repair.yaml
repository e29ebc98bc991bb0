# Repair on SWE-bench Verified, in its own images, on one 8×H100 node:
#   codescout eval --config eval_swe_bench_verified_repair model.path=HUB_NAME_OR_EXPORT_OR_RUN
# The result's folder gets a predictions.jsonl, which SWE-bench's own harness reads.
run_dir: runs/eval_swe_bench_verified_repair

model:
  path: Qwen/Qwen3-32B
  template_args: {enable_thinking: false}

data:
  validation: princeton-nlp/SWE-bench_Verified:test

env:
  kind: repair
  test_seconds: 1800  # the harness's own limit

sandbox:
  isolation: auto
  timeout_seconds: 120
  memory_mb: 8192
  max_processes: 1024
  scratch_mb: 2048
  disk_mb: 2048
  max_output_bytes: 10000

engine:
  kind: sglang
  servers: 4
  tensor_parallel: 2
  first_gpu: 0

rollout:
  max_turns: 40
  context: 32768
  max_new_tokens: 4096
  concurrency: 32  # each episode needs another image
  episode_timeout_seconds: 7200

validation:
  sampling: {temperature: 0.7, top_k: 20, top_p: 0.8}
  last_turn_reminder: true

eval:
  fit_context: true
