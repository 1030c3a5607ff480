"""Faults on a picture's way from the dataset to the language model."""
