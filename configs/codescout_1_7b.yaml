# CodeScout-1.7B (arXiv 2603.17829) on one 8×H100 node: four GPUs generate, four train.
# It starts from the export of the codescout_1_7b_rft recipe, so run that first.
extends: codescout_4b
run_dir: runs/codescout_1_7b
steps: 100

model:
  path: runs/codescout_1_7b_rft/export/final

rollout:
  max_turns: 4
  context: 32768
