"""Load, plot and diagnose runs. Nothing here imports JAX."""
