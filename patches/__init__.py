"""One module for each fault. Modules that start with an underscore hold what several of them share.

None of them imports torch at the top: `apply()` and `vlfix status` load them all.
"""
