"""Boxes, polygons, run-length masks and predictions."""
