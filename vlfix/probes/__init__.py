"""One probe for each fault: tiny offline models, measured against a reference that does not depend on the fix.

A probe is a generator of `Case`s. Each keeps clear of the other faults, so that a failure on stock has one cause.
"""
