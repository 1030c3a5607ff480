"""Tiny models, references and ranks for the probes, and `doctor`, which runs them. `apply()` loads none of it."""
