"""Mask, box and video metrics."""
