"""The built-in sampler: JAX, in the trainer's process, with a paged KV cache."""
