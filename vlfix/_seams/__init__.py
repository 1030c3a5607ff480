"""The upstream places that fixes share, and what they need to know there.

Nothing here imports torch at the top: `apply()` and `vlfix status` load it all.
"""
