"""Pinned environments, and the commands that run vlfix in them. Not installed; needs only the standard library."""
