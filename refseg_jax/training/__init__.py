"""Training of every model: the run's config, the training step and loop, checkpoints, validation and ablations."""
