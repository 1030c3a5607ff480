import functools
import subprocess
import sys

import launchers
import toy
from stacks import needs

from matrix import environments


@needs(trl=">=0.24,<0.25")  # one stack is enough
def test_every_rank_and_child_is_patched(tmp_path):
    home = tmp_path / "env"
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    (environments.site_packages(home) / "stack.pth").write_text("\n".join(p for p in sys.path if "site-packages" in p))
    python = functools.partial(toy.run, python=str(home / "bin/python"), cwd=home)
    assert python("-m", "pip", "install", environments.wheel(tmp_path / "dist")).returncode == 0
    launchers.check_every_rank_and_child(python, "deepspeed", tmp_path)
