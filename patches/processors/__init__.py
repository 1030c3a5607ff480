"""Faults in what a processor does with its settings."""
