# Train the agent that you already use while it works: Qwen3-Coder-30B-A3B with LoRA, on one 8×H100 node.
# Agents call the proxy and report their scores (docs/proxy.md). env.frozen=true is the control arm.
run_dir: runs/external_agent_coder_30b
steps: 100

model:
  path: Qwen/Qwen3-Coder-30B-A3B-Instruct
  lora: {rank: 32, alpha: 32, targets: [q_proj, k_proj, v_proj, o_proj]}

env:
  kind: external
  group_by: release

hardware: {device: h100, count: 8}

# The four training GPUs share one row.
mesh:
  sequence: 4

trainer:
  row_widths: 8
  remat: keep_attention

engine:
  kind: sglang
  servers: 2
  tensor_parallel: 2
  first_gpu: 4

rollout:
  group_size: 4
  groups_per_step: 1
  max_staleness: 4
  context: 131072
  max_new_tokens: 16384
  episode_timeout_seconds: 7200

loss:
  kind: grpo
  advantage: entropic
  kl: 0.1
  importance_cap: 2.0

optimizer:
  lr: 4.0e-5

checkpoint:
  every: 1
  keep: 3
