"""Loads models, runs them on images and videos, and saves the results."""
