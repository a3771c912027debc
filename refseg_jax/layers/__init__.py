"""Flax layers that the models share."""
