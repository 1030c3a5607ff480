"""Faults of video files."""
