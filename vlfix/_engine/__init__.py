"""Decides which faults to patch, and binds their fixes. It knows no model, and imports no torch."""
