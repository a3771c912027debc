"""Cascade: a frozen detector proposes objects, a trained ranker picks one, and a frozen mask decoder segments it."""
