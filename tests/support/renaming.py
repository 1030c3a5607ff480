"""A TRL in which one name has moved, as it may in its next release. The class is rebuilt in its own module."""

import ast
import importlib
import inspect

import transformers

from vlfix._engine import registry, stack
from vlfix._engine.releases import matches


def declared_names(spec):
    """Each (method or None, name) that some fix relies on here, and that is TRL's to rename."""
    versions, found = stack.detect(), set()
    faults = [fault for fault in registry.faults() if matches(fault.affects, versions)]
    faults = [fault for fault in faults if not fault.trainers or spec.name in fault.trainers]
    fixes = [fix for fault in faults for fix in fault.fixes if matches(fix.only_on, versions)]
    for wrap in [target for fix in fixes for target in fix.targets() if matches(target.only_on, versions)]:
        owner, _, method = wrap.target.rpartition(".")
        if owner == f"{spec.module}:{spec.name}":
            found |= set() if hasattr(transformers.Trainer, method) else {(None, method)}
            has_sibling = wrap.signature_of and hasattr(getattr(_module(spec), spec.name), wrap.signature_of)
            found |= {(wrap.signature_of if has_sibling else method, name) for name in wrap.needs}
            due = [name for name, releases in wrap.attributes.items() if matches(releases, versions)]
            found |= {(None, name) for name in due if ":" not in name}
    return sorted(found, key=str)


def _module(spec):
    return importlib.import_module(spec.module)


def _rename_parameter(definition, method, old, new):
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef) and node.name == method:
            for inner in ast.walk(node):
                for field in {ast.arg: ["arg"], ast.Name: ["id"]}.get(type(inner), ()):
                    setattr(inner, field, new if getattr(inner, field) == old else getattr(inner, field))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == method:
            for keyword in [keyword for keyword in node.keywords if keyword.arg == old]:
                keyword.arg = new


def _rename_attribute(definition, old, new):
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef) and node.name == old:
            node.name = new
        if isinstance(node, ast.Attribute) and node.attr == old and getattr(node.value, "id", None) == "self":
            node.attr = new


def renamed(spec, method, name):
    """Returns the trainer with a method or an attribute renamed, or with that method's parameter."""
    module = _module(spec)
    definition = next(
        node for node in ast.parse(inspect.getsource(module)).body if getattr(node, "name", 0) == spec.name
    )
    before = ast.dump(definition)
    if method:
        _rename_parameter(definition, method, name, f"{name}_v2")
    else:
        _rename_attribute(definition, name, f"{name}_v2")
    assert ast.dump(definition) != before, f"{spec.name} has no {name}"
    names = {}
    exec(compile(ast.Module([definition], []), module.__file__, "exec"), vars(module), names)
    return names[spec.name]
