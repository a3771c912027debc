"""Overlays, attention maps, video frames and contact sheets."""
