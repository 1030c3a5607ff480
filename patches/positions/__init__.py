"""Faults in where a token or a patch is taken to be."""
