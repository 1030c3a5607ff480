import json
import os
import subprocess
import sys

import toy

LIST_IMPORTS = """
import sys
from vlfix._cli import main
main(["status"])
print(sorted({"torch", "transformers"} & set(sys.modules)))
"""


def test_status_lists_the_faults_without_importing_anything(tmp_path):
    for name, version in (("transformers", "4.53.2"), ("trl", "0.20.0"), ("torch", "2.6.0")):
        toy.write_package(tmp_path, name, version)
    text = toy.run("-c", LIST_IMPORTS, path=tmp_path).stdout
    assert "transformers 4.53.2, trl 0.20.0" in text and "rollout ignores the image" in text and text.endswith("[]\n")
    record = json.loads(toy.run("-m", "vlfix", "status", "--json", path=tmp_path).stdout)
    present = {fault["id"]: fault["present"] for fault in record["faults"]}
    assert present["sampling-defaults"] and not present["patch-positions"]


def test_doctor_says_what_to_install():
    done = toy.run("-m", "vlfix", "doctor", "--json")
    assert done.returncode == 2 and "pip install torch transformers" in done.stderr
    assert json.loads(done.stdout)["ok"] is False


def test_the_gpu_tests_say_that_they_did_not_run():
    done = toy.run("-m", "matrix.on_device")
    assert done.returncode == 2 and "did not run" in done.stdout


def test_steps_prints_a_seam_in_order():
    assert {"rollout", "scoring", "forward"} <= set(toy.run("-m", "vlfix", "steps").stdout.split())
    lines = toy.run("-m", "vlfix", "steps", "rollout").stdout.splitlines()
    places = [line.split()[1] for line in lines if line.startswith("prepare")]
    assert places.index("Rollout.INLINE_IMAGES") < places.index("Rollout.IMAGE_LOADING")
    assert len({line.split()[2] for line in lines}) == len(lines)
    done = toy.run("-m", "vlfix", "steps", "rolout")
    assert done.returncode == 2 and "no seam named 'rolout'" in done.stderr


def test_status_reads_the_variables_as_people_type_them(tmp_path):
    toy.write_package(tmp_path, "transformers", "4.53.2")
    variables = {"VLFIX_SKIP": "Rotary_Precision, hook-leek", "VLFIX_SPEEDUP": "1"}
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run([sys.executable, "-m", "vlfix", "status"], env=environment, capture_output=True, text=True)
    assert "will not be patched: rotary-precision." in done.stdout and len(done.stderr) < 250
    assert "Did you mean hook-leak?" in done.stderr and "Did you mean VLFIX_SPEEDUPS?" in done.stderr


def test_a_closed_pipe_is_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-m", "vlfix", "status", "--json"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")
