"""Rollouts that vLLM samples, colocated or as a server."""
