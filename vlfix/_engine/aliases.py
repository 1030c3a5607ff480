"""Replaces a module-level function wherever it has been imported by name."""

import sys
from types import ModuleType

# These lie beneath transformers and TRL, so they hold no alias of theirs. They are most of what a sweep would read.
_FOUNDATIONS = {"torch", "torchvision", "triton", "numpy", "scipy", "sympy", "mpmath", "pandas", "pyarrow", "networkx"}


def replace_aliases(old: object, new: object) -> None:
    """Replaces a function, by identity, in each `from x import f` and each module-level table that has kept it."""
    home = str(getattr(old, "__module__", "")).partition(".")[0]
    for name, module in sys.modules.copy().items():  # a list of pairs would set off a full garbage collection
        package = name.partition(".")[0]
        if (package in _FOUNDATIONS and package != home) or not issubclass(type(module), ModuleType):
            continue
        namespaces = [object.__getattribute__(module, "__dict__")]  # never wakes a lazy module
        if package == home:
            namespaces += [value for value in list(namespaces[0].values()) if type(value) is dict]
        for namespace in namespaces:
            if id(old) in map(id, namespace.values()):
                namespace.update({key: new for key, value in namespace.copy().items() if value is old})
