"""Durations as text."""


def format_duration(seconds: float) -> str:
    """Return an estimate of `seconds` in a suitable unit, such as "40 s", "12 min" or "2.5 h"."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
