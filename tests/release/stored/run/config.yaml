run_dir: run
seed: 0
steps: 2
model:
  path: tiny-random
  revision: null
  compute_dtype: auto
  yarn: null
  lora: null
  freeze_embeddings: false
  template_args: {}
data:
  train: train.jsonl
  validation: validation.jsonl
  holdout: null
repos:
  source: repos
  cache_dir: cache
  cache_gb: 50.0
sandbox:
  isolation: bubblewrap
  timeout_seconds: 30.0
  memory_mb: 2048
  max_processes: 256
  scratch_mb: 256
  max_output_bytes: 30000
  disk_mb: 512
  layer: overlay
  python: null
  images: docker://{image}
env:
  kind: localization
  prompts: brief
  prompt_turns: 4
  max_calls_per_turn: 5
rewards:
- fn: multilevel_localization_f1_reward
  weight: 1.0
  args: {}
- fn: multiturn_reward
  weight: 1.0
  args:
    minimal_turns: 2
    maximal_turns: 2
engine:
  kind: jax
  urls: []
  max_batch: 8
  cache_tokens: null
  servers: 4
  tensor_parallel: 1
  first_gpu: 4
  device: cuda
  python: null
  server_args: []
  weights_dir: /dev/shm
  start_timeout_seconds: 900.0
  hang_timeout_seconds: 120.0
rollout:
  group_size: 4
  groups_per_step: 2
  max_staleness: 0
  temperature: 1.0
  max_turns: 3
  context: 768
  max_new_tokens: 160
  last_turn_reminder: false
  episode_timeout_seconds: 1800.0
  attempts: 3
  max_failure_rate: 0.25
  concurrency: 256
proxy:
  host: 127.0.0.1
  port: 8000
  aliases: []
  max_request_mb: 16.0
  max_storage_gb: 20.0
sft:
  source: scripted
  scripted_tasks: null
  rows: null
  min_reward: null
  reward_part: null
  epochs: 16
  batch_size: 2
  shuffle: true
  max_tokens: null
  history: verbatim
  optimizer:
    lr: 0.01
    schedule: constant
    warmup: 0.0
    beta1: 0.9
    beta2: 0.999
    eps: 1.0e-08
    weight_decay: 0.0
    clip_norm: 1.0
loss:
  kind: gspo
  clip_low: null
  clip_high: null
  average: null
  advantage: centered
  max_advantage: 20.0
  kl: 0.1
  importance_cap: null
  updates_per_batch: 1
optimizer:
  lr: 0.0003
  schedule: constant
  warmup: 0.0
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  clip_norm: 1.0
hardware:
  device: h100
  count: 8
mesh:
  data: 1
  fsdp: null
  tensor: 1
  sequence: 1
trainer:
  row_tokens: null
  targets_per_token: 1
  row_widths: 1
  rows_per_device: 1
  remat: full
  kernels: auto
  profile_steps: []
  max_logprob_gap: 0.5
  stop_on_collapse: false
checkpoint:
  every: 100
  keep: 1
export:
  every: null
  dtype: bfloat16
  adapter: false
validation:
  every: null
  sampling:
    temperature: 0.0
    top_p: 1.0
    top_k: null
  max_turns: null
  last_turn_reminder: null
eval:
  dir: null
  checkpoint: null
  limit: null
  rollouts: 1
  endpoint: null
  endpoint_args: {}
provenance:
  format: 1
  python: 3.11.7
  codescout-jax: 0.1.0
  jax: 0.10.2
  jaxlib: 0.10.2
  flax: 0.12.8
  optax: 0.2.9
  orbax-checkpoint: 0.12.13
  grain: 0.2.19
  transformers: 5.27.1
  numpy: 2.4.6
