"""Faults in which tokens are trained, and in the loss that a model takes of them."""
