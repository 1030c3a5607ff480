"""Faults of sampling."""
