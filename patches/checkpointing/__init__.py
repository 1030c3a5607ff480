"""Faults of the backward pass under checkpointing."""
