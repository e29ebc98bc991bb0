# Localization on SWE-bench Verified, with CodeScout's sampling and turn limit, on one 8×H100 node:
#   codescout eval --config eval_swe_bench_verified model.path=HUB_NAME_OR_EXPORT_OR_RUN
run_dir: runs/eval_swe_bench_verified

model:
  path: OpenHands/CodeScout-4B
  template_args: {enable_thinking: false}

data:
  validation: adityasoni17/SWE-bench_Verified-code-search:test

# The prompts are left unset, so that a model gets those that it was trained with: `codescout` for the released ones.
env:
  kind: localization

engine:
  kind: sglang
  servers: 8
  first_gpu: 0
  cache_tokens: 262144  # with engine.kind=jax: 36 GiB for a 4B model

sandbox:
  isolation: auto

rollout:
  context: 65536  # the released 4B's episodes reach 57k tokens
  max_new_tokens: 8192

validation:
  sampling: {temperature: 0.7, top_k: 20, top_p: 0.8}
  max_turns: 15
  last_turn_reminder: true

eval:
  fit_context: true
