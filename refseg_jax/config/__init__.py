"""Validated settings, config files and command-line overrides. Nothing here imports JAX."""
