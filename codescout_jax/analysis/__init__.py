"""Load, plot and diagnose runs. Nothing here imports JAX."""

from codescout_jax.analysis.curves import plot_curves
from codescout_jax.analysis.diagnoses import diagnose
from codescout_jax.analysis.findings import Finding
from codescout_jax.analysis.report import write_report
from codescout_jax.analysis.runs import Run, config_differences, load_run, load_runs

__all__ = [
    "Finding",
    "Run",
    "config_differences",
    "diagnose",
    "load_run",
    "load_runs",
    "plot_curves",
    "write_report",
]
