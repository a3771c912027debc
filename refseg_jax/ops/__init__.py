"""Array operations in plain JAX. `cpu.py` and `gpu.py` hold every backend-specific path."""
