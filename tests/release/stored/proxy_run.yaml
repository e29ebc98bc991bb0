run_dir: proxy_run
steps: 2
model: {path: tiny-random, lora: {rank: 2}}
env: {kind: external}
rollout: {group_size: 2, groups_per_step: 1, max_staleness: 8, context: 512, max_new_tokens: 8}
engine: {max_batch: 1}
loss: {kind: grpo, importance_cap: 2.0}
optimizer: {lr: 1.0e-3}
checkpoint: {every: 1}
export: {adapter: true}
