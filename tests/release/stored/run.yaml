run_dir: run
steps: 2
model: {path: tiny-random}
data: {train: train.jsonl, validation: validation.jsonl}
repos: {source: repos, cache_dir: cache}
env: {prompts: brief}
rewards:
  - fn: multilevel_localization_f1_reward
  - {fn: multiturn_reward, args: {minimal_turns: 2, maximal_turns: 2}}
sft: {source: scripted, epochs: 16, batch_size: 2, optimizer: {lr: 1.0e-2}}
rollout: {group_size: 4, groups_per_step: 2, max_turns: 3, context: 768, max_new_tokens: 160}
engine: {max_batch: 8}
loss: {kl: 0.1}
optimizer: {lr: 3.0e-4}
checkpoint: {every: 100, keep: 1}
