"""One module for each fault, beside its probe. Modules that start with an underscore serve their own folder.

A fault's module imports no torch at the top: `apply()` and `vlfix status` load them all.
"""
