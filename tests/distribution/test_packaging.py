"""vlfix as users get it: built, installed by pip beside a pinned stack, and run outside the checkout."""

import functools
import shutil
import subprocess
import sys
import zipfile

import launchers
import pytest
import toy

from matrix import environments
from matrix.stacks import Stack

SOURCE = [path for folder in ("vlfix", "patches") for path in (environments.ROOT / folder).rglob("*.py")]
STATE = """import transformers.generation.utils, sys
print("vlfix._engine" in sys.modules and sys.modules["vlfix"].status()["rollout-checkpointing"].state)
"""
LOADED = "import sys; print(sorted({'wrapt', 'packaging', 'vlfix._engine', 'torch'} & set(sys.modules)))"
MAIN_JOB = """
import vlfix
vlfix.apply(strict=True)
from vlfix._lab.steps.written import WrittenStep
step = WrittenStep("idefics3", gradient_checkpointing=True)
print(step.run().loss_error(with_rollout=True) < 1e-3, vlfix.__file__)
"""


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    return environments.wheel(tmp_path_factory.mktemp("dist")).parent


def beside_a_stack(home):
    """A new environment that sees the packages of the 4.57.6 stack."""
    packages = environments.site_packages(environments.build(Stack.parse("4.57.6+0.24.0")).parent.parent)
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    (environments.site_packages(home) / "stack.pth").write_text(f"{packages}\n{(packages / 'base.pth').read_text()}")
    return functools.partial(toy.run, python=str(home / "bin/python"), cwd=home)


def pip(python, *arguments, **variables):
    done = python("-m", "pip", *arguments, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory, dist):
    python = beside_a_stack(tmp_path_factory.mktemp("installed"))
    pip(python, "install", next(dist.glob("*.whl")))
    return python


def test_what_the_wheel_holds(dist):
    names = zipfile.ZipFile(next(dist.glob("*.whl"))).namelist()
    assert {name.partition("/")[0] for name in names if "dist-info" not in name} == {"vlfix", "vlfix.pth"}
    source = {f"vlfix/{path.relative_to(environments.ROOT)}".replace("vlfix/vlfix", "vlfix") for path in SOURCE}
    assert source <= set(names), "add the new folder to `packages` in pyproject.toml"
    assert "vlfix/py.typed" in names and any(name.endswith("LICENSE") for name in names)


def test_the_verify_variable_alone_checks_a_stock_run_and_patches_nothing(installed):
    script = "import transformers.trainer, vlfix; print({fault.state for fault in vlfix.status()} - {'not needed'})"
    script += "; print(hasattr(transformers.Trainer.__init__, '__vlfix__'))"
    assert installed("-c", script, VLFIX_VERIFY="1").stdout.split("\n")[:2] == ["{'skipped'}", "True"]


@pytest.mark.parametrize(
    "source", ["wheel", *(pytest.param(each, marks=pytest.mark.slow) for each in ("sdist", "git"))]
)
def test_the_main_job_runs_outside_the_checkout(source, dist, tmp_path):
    python, target = beside_a_stack(tmp_path / "env"), next(dist.glob("*.whl" if source == "wheel" else "*.tar.gz"))
    if source == "git":
        repository = environments.source_copy(tmp_path)
        identity = ["-c", "user.name=vlfix", "-c", "user.email=vlfix@localhost"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Source"]):
            subprocess.run(["git", *command], cwd=repository, check=True)
        target = f"vlfix @ git+file://localhost{repository}"  # pip 23.2 refuses such a URL without a host
    pip(python, "install", target)
    done = python("-c", MAIN_JOB)
    assert done.stdout.splitlines()[-1].startswith(f"True {tmp_path}/env"), done.stderr


@pytest.mark.slow
def test_the_extra_moves_no_pin_and_uninstalling_leaves_nothing(dist, tmp_path):
    python, project = beside_a_stack(tmp_path / "env"), tmp_path / "project"
    shutil.copytree(environments.ROOT / "examples/host_project", project)
    pip(python, "install", project)
    assert python("-c", "import shape_trainer; print(shape_trainer.IS_PATCHED)").stdout == "False\n"
    before, files = set(pip(python, "list", "--format=freeze").split()), set((tmp_path / "env").rglob("*vlfix*"))
    pip(python, "install", "--find-links", dist, f"{project}[vlfix]")
    assert {pin.partition("=")[0] for pin in set(pip(python, "list", "--format=freeze").split()) ^ before} == {"vlfix"}
    assert python("-c", f"import shape_trainer; {STATE}").stdout == "applied\n"
    pip(python, "uninstall", "-y", "vlfix", VLFIX="1")
    assert set((tmp_path / "env").rglob("*vlfix*")) == files
    assert python("-c", "", VLFIX="1").stderr == ""


@pytest.mark.parametrize(("value", "state"), [("", "False"), ("off", "False"), ("Yes", "applied")])
def test_nothing_changes_until_asked(installed, value, state):
    assert installed("-c", LOADED, VLFIX=value).stdout == "[]\n"
    assert installed("-c", STATE, VLFIX=value).stdout == f"{state}\n"


def test_sitecustomize(installed, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import vlfix.auto\n")
    assert installed("-c", LOADED, path=tmp_path).stdout == "[]\n"
    assert installed("-c", STATE, path=tmp_path).stdout == "applied\n"


def test_bad_values_warn_once_and_stop_nothing(installed):
    done = installed("-W", "error", "-c", "import vlfix; vlfix.apply(); print('started')", VLFIX="perhaps")
    assert done.stdout == "started\n" and done.stderr.count("VLFIX='perhaps' is not understood") == 1
    assert installed("-m", "pip", "--version", VLFIX="1", VLFIX_SKIP="?", VLFIX_STRICT="?").returncode == 0


@pytest.mark.parametrize("launcher", ["torchrun", pytest.param("accelerate", marks=pytest.mark.slow)])
def test_every_rank_and_child_is_patched(installed, launcher, tmp_path):
    launchers.check_every_rank_and_child(installed, launcher, tmp_path)
