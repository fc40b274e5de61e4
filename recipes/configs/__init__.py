"""Settings and command lines. Nothing here imports JAX, so `--help` is fast."""
