"""Faults on an image's way from the dataset to the language model."""
