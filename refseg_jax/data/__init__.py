"""Records, datasets, generated scenes and the training pipeline. Nothing here needs JAX."""
