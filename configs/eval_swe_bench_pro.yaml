# Localization on SWE-bench Pro, played as on Verified:
#   codescout eval --config eval_swe_bench_pro model.path=HUB_NAME_OR_EXPORT_OR_RUN
extends: eval_swe_bench_verified
run_dir: runs/eval_swe_bench_pro

data:
  validation: adityasoni17/SWE-bench_Pro-code-search:test
