"""Pretrained encoders that several models share."""
