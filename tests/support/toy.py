"""Packages on disk that carry only a name and a version, for testing the engine without torch."""

import os
import subprocess
import sys
import textwrap


def write_package(folder, name, version, **modules):
    (folder / name).mkdir(exist_ok=True)
    (folder / name / "__init__.py").write_text(f'__version__ = "{version}"\n')
    for module, source in modules.items():
        (path := folder / name / f"{module}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))


def run(*arguments, path=None, python=sys.executable, cwd=None, **variables):
    """With another Python, the checkout is off the path."""
    paths = [path, os.environ.get("PYTHONPATH") if python == sys.executable else None]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))} | variables
    return subprocess.run(
        [python, *map(str, arguments)], capture_output=True, text=True, env=variables, cwd=cwd, timeout=600
    )
