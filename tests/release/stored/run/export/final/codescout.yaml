model:
  template_args: {}
sandbox:
  max_output_bytes: 30000
env:
  kind: localization
  prompts: brief
  prompt_turns: 4
  max_calls_per_turn: 5
rollout:
  max_turns: 3
  context: 768
  max_new_tokens: 160
  last_turn_reminder: false
provenance:
  format: 1
  step: 34
