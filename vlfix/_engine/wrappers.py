"""Looks beneath other people's wrappers, also those that were written without `functools.wraps`."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_UPSTREAM = ("transformers", "trl", "torch", "peft", "vlfix")
_LARGEST_CONTAINER = 64


def plain_function(attribute: object) -> Any:
    return attribute.__func__ if isinstance(attribute, (classmethod, staticmethod)) else attribute


def _is_opaque(function: object) -> bool:
    """Says whether it takes `*args`, and belongs to no library that vlfix patches."""
    if not isinstance(function, FunctionType) or not function.__code__.co_flags & inspect.CO_VARARGS:
        return False
    return str(function.__globals__.get("__name__")).partition(".")[0] not in _UPSTREAM


def _held_by(function: Any, owner: Any) -> list[object]:
    held: list[Any] = [getattr(function, name, None) for name in ("__wrapped__", "__func__", "func")]
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # an empty cell
            held.append(cell.cell_contents)
    if not _is_opaque(function):
        return held
    # A script keeps the original in a global, a default, a table, or an attribute of the class or of an object.
    names = function.__code__.co_names
    held += [function.__globals__.get(name) for name in names]
    held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for holder in [owner, *(value for value in held if not isinstance(value, type | ModuleType))]:
        if type(holder) in (dict, list, tuple) and len(holder) <= _LARGEST_CONTAINER:
            held += holder.values() if type(holder) is dict else holder
        else:
            held += [getattr(holder, "__dict__", {}).get(name) for name in names]
    return held


def reachable(attribute: object, owner: object) -> Iterator[Any]:
    """Yields the attribute's function and the callables that it may pass a call on to, nearest first."""
    found, seen = [attribute], set()
    for function in map(plain_function, found):
        if callable(function) and not isinstance(function, type) and id(function) not in seen:
            seen.add(id(function))
            yield function
            found += _held_by(function, owner)


def beneath_opaque_wrappers(attribute: Any, owner: object, name: str) -> Any:
    """Returns the method of this name that a `(*args, **kwargs)` wrapper passes its call on to, or else the wrapper."""
    wrapper = inspect.unwrap(plain_function(attribute))
    if not _is_opaque(wrapper):
        return attribute
    named = wrapper.__code__.co_varnames[1 : wrapper.__code__.co_argcount]
    for function in reachable(wrapper, owner):
        code = getattr(inspect.unwrap(function), "__code__", None)
        if (
            code
            and code is not wrapper.__code__
            and code.co_name == name
            and code.co_varnames[1 : len(named) + 1] == named
        ):
            return function
    return attribute


def stock_function(function: Any) -> Any:
    """Returns the function at the bottom of all wrappers, ours and others'."""
    function = inspect.unwrap(plain_function(function))
    if getattr(function, "__qualname__", "").endswith("<locals>.wrapped"):  # a decorator that leaves no `__wrapped__`
        inner = [value for value in inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(value)]
        return stock_function(inner[0]) if len(inner) == 1 else function
    return function


def home_of(function: object) -> str:
    """Returns the module in which the function beneath all wrappers was written."""
    return str(getattr(stock_function(function), "__globals__", {}).get("__name__"))


def names_in(function: object) -> set[str]:
    """Returns the variables, attributes and strings that the function's own code mentions."""
    if (code := getattr(function, "__code__", None)) is None:
        return set()
    return {*code.co_names, *code.co_varnames, *(value for value in code.co_consts if isinstance(value, str))}


def strings_in(function: object) -> set[str]:
    """Returns the strings in a function's code, also those in its comprehensions and its tuples."""
    found, values = set(), list[Any]([getattr(stock_function(function), "__code__", None)])
    for value in values:
        values += value.co_consts if isinstance(value, CodeType) else value if type(value) in (tuple, frozenset) else ()
        found |= {value} if type(value) is str else set()
    return found


@functools.cache
def attributes_set(cls: type) -> frozenset[str] | None:
    """Returns the attributes that a class has or that its code assigns, or None if its `__init__` is not its own."""
    # ms-swift deletes the constructor of TRL's class, where most attributes are set.
    if home_of(vars(cls).get("__init__")) != cls.__module__:
        return None
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == cls.__module__.partition(".")[0]]
    methods = [stock_function(value) for base in bases for value in vars(base).values() if inspect.isfunction(value)]
    # A read does not count: `self.use_vllm` may go while `args.use_vllm` stays.
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    assigning = [code for code in codes if dis.opmap["STORE_ATTR"] in code.co_code[::2]]
    stores = [each for code in assigning for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"]
    return frozenset([*dir(cls), *(each.argval for each in stores)])
