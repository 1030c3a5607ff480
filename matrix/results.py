"""The result files, and whether the code has changed since they were written.

A fault's cell is stale when its patch module, its probe, anything they import from vlfix, or the set of its fixes that
apply to the stack has changed. Comments, docstrings, layout and a record's prose do not count.
"""

import ast
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from vlfix import _registry
from vlfix._fault import Fault, matches

from .environments import ROOT
from .stacks import Stack

FOLDER = ROOT / "matrix/results"
_BINDING = tuple(ROOT / f"vlfix/{name}.py" for name in ("_binding", "_call", "_classes", "_patch"))
_NOT_BEHAVIOUR = {"effect", "remedy", "errors", "upstream", "affects", "only_on"}


@functools.cache
def _parsed(path: Path) -> tuple[str, tuple[Path, ...]]:
    """The file's code without its prose, and the neighbouring modules that it imports."""
    tree, imported = ast.parse(path.read_text()), []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == 1:
            imported += [path.with_name(f"{name}.py") for name in ([node.module] if node.module else _names(node))]
        if isinstance(node, ast.Call):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in _NOT_BEHAVIOUR]
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [line for line in body if not _is_prose_or_import(line)]
    kept = [type(node).__name__ + _leaf(node) for node in ast.walk(tree)]  # `ast.dump` differs between Pythons
    return " ".join(kept), tuple(imported)


def _names(node: ast.ImportFrom) -> list[str]:
    return [alias.name for alias in node.names]


def _leaf(node: ast.AST) -> str:
    fields = ("id", "attr", "arg", "name", *(["value"] if isinstance(node, ast.Constant) else []))
    return "".join(repr(getattr(node, field)) for field in fields if hasattr(node, field))


def _is_prose_or_import(line: ast.stmt) -> bool:
    is_prose = isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
    return is_prose or isinstance(line, ast.Import | ast.ImportFrom)


@functools.cache
def _code_of(fault_id: str, probe: str) -> str:
    paths = [ROOT / f"patches/{fault_id.replace('-', '_')}.py", ROOT / f"vlfix/probes/{probe.partition(':')[0]}.py"]
    for path in paths:
        paths += [other for other in dict.fromkeys(_parsed(path)[1]) if other not in paths]
    return "".join(_parsed(path)[0] for path in sorted({*paths, *_BINDING}))


def fingerprint(fault: Fault, stack: Stack) -> str:
    is_on = matches(fault.affects, stack.versions)
    fixes = [is_on and matches(fix.only_on or {}, stack.versions) for fix in fault.fixes]
    return hashlib.sha256(f"{_code_of(fault.id, fault.probe)}{fixes}".encode()).hexdigest()[:8]


def faults_of(stack: Stack) -> list[Fault]:
    return [fault for fault in _registry.faults() if stack.trl or "trl" not in fault.affects]


def load(stack: Stack) -> dict[str, Any]:
    path = FOLDER / f"{stack.name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def stale_faults(stack: Stack) -> list[Fault]:
    record = load(stack)
    if "unusable" in record:
        return []
    cells = record.get("faults", {})
    return [fault for fault in faults_of(stack) if cells.get(fault.id, {}).get("code") != fingerprint(fault, stack)]


def save(stack: Stack, record: dict[str, Any]) -> None:
    """One line for each cell, so that a diff shows what moved."""

    def written(name: str, value: Any) -> str:
        if name not in ("faults", "answers"):
            return json.dumps(value)
        return "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value[key])}" for key in sorted(value)) + "\n }"

    FOLDER.mkdir(exist_ok=True)
    draft = FOLDER / f"{stack.name}.draft"
    draft.write_text(
        "{\n" + ",\n".join(f' "{name}": {written(name, value)}' for name, value in record.items()) + "\n}\n"
    )
    draft.replace(FOLDER / f"{stack.name}.json")
