# A scout for real issues, on two CPU cores. Tasks come from the fixes in public repositories'
# histories; their labels give a warm start, and GRPO follows. Validation uses two other
# repositories. To use clones that you have, set repos.source to a folder of them, as OWNER/NAME.
extends: quickstart
run_dir: runs/cpu_real_issues
steps: 16

data:
  train:
    from_git:
      - sqlalchemy/alembic@20e58db01cad3432c24734e11b893303cdb687a4
      - beetbox/beets@07f39c5204997a356fd98b7e88ba9b185efb2e66
      - nedbat/coveragepy@210ade2b3bed97c089ba29255c9a342c5b7aee14
      - psf/black@8947c48ef2077c3a301b03c1e814dc2e3f78436e
      - aio-libs/aiohttp@495e778360d1924da63e16dba0f0d76baf56a56a
      - Python-Markdown/markdown@bb50627dc07fde6ee5ed7478464062c537ebad2c
      - pallets/werkzeug@1b00618e787f40dfb21eba29caf8f8be7c8e1d93
      - pallets/click@2c8cd3ac958a7eb316d67f2d316c27086c4c0369
      - tornadoweb/tornado@e530031405e2154654dedc4c84d5656b557ea310
      - mkdocs/mkdocs@2862536793b3c67d9d83c33e0dd6d50a791928f8
    count: 400
    min_words: 20
  validation:
    from_git:
      - python-trio/trio@60d0c2f84854ec6ef74995663dcdce3296840485
      - sqlalchemy/mako@222b76b6b92b4b35571635804c1a1bb225ffe350
    count: 32
    min_words: 20

env:
  search: true
  search_hits: 1  # Given three, a model this small mixes their names up.

sft:
  source: labels
  scripted_tasks: 48
  optimizer: {schedule: cosine}

rollout:
  max_turns: 3
  context: 1024
  max_issue_tokens: 128

optimizer:
  lr: 4.0e-5

checkpoint:
  every: 1000
  keep: null
