"""Faults of a whole step, over micro-batches and ranks."""
