"""Counts as text."""


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun`, which must have a regular plural, such as "1 image" or "1,200 images"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
