"""Metrics, scoring protocols and reports."""
