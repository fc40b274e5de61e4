"""Simulators on the host. It imports no JAX, so a worker starts soon and takes no device."""
