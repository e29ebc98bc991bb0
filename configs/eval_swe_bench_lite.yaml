# Localization on SWE-bench Lite, played as on Verified:
#   codescout eval --config eval_swe_bench_lite model.path=HUB_NAME_OR_EXPORT_OR_RUN
extends: eval_swe_bench_verified
run_dir: runs/eval_swe_bench_lite

data:
  validation: adityasoni17/SWE-bench_Lite-code-search:test
