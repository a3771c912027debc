"""Shipped presets: one short file per experiment, each with a `get_config()`."""
