"""`make bench`. Each figure is a ratio of two things measured side by side in one process, or a count."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import environments, suites
from ..stacks import TODAY, Stack

RESULTS = Path(__file__).with_name("results.json")
_TODAY = str(TODAY)
_PLAN = (
    ("startup:interpreter", "4.57.6+0.24.0"),
    ("startup:applying", "4.57.6+0.24.0"),
    ("startup:applying", _TODAY),
    ("positions:rope_index", "5.3.0+0.29.1"),
    ("steps:tiny_overhead", "4.53.2+0.20.0"),
    ("steps:tiny_overhead", _TODAY),
    ("steps:six_tiny_steps", _TODAY),
    ("steps:offline_overhead", _TODAY),
    ("steps:real_overhead", "4.53.2+0.20.0"),
    ("steps:media_route", _TODAY),
    ("resuming:real_model", _TODAY),
    ("video:real_model", _TODAY),
    ("video:memory", _TODAY),
    ("scanning:building", _TODAY),
    ("scanning:scan", _TODAY),
    ("sharing:recipes_without_dropout", _TODAY),
    ("sharing:other_models", _TODAY),
    ("sharing_elsewhere:sharded", _TODAY),
    ("sharing_elsewhere:with_vllm", "5.25.1+1.21.0@vllm"),
    ("sharing:beside_the_peer", _TODAY),
    ("sharing:on_the_host", _TODAY),
    ("sharing:real_model", _TODAY),
    ("steps:checkpointing", "4.57.6+0.24.0"),
    ("steps:frozen_tower", "4.57.6+0.24.0"),
    ("steps:verifying", "4.57.6+0.24.0"),
    ("rollouts:against_workarounds", "4.53.2+0.20.0"),
    ("rollouts:in_a_group", "4.53.2+0.20.0"),
    ("vllm_rollouts:real_model", "5.17.0+1.10.0@vllm"),
    ("alarms:tiny_models", "4.53.2+0.20.0"),
    ("alarms:tiny_models", _TODAY),
    ("alarms:real_model", "4.57.6+0.24.0"),
    ("learning:rewards", "4.53.2+0.20.0"),
    ("rollouts:red_circle", "4.53.2+0.20.0"),
    ("rollouts:red_circle", "4.56.2+0.22.2"),
)


_EXTRAS: dict[str, tuple[str, ...]] = {"sharing:beside_the_peer": ("prefix-grouper==0.0.1.post1",)}
_EXTRAS |= dict.fromkeys(("video:real_model", "video:memory"), environments.decoder(TODAY))


def load() -> dict[str, Any]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def run(filters: Sequence[str]) -> int:
    """Runs those whose `name@stack` holds one of the filters, and saves after each."""
    plan = [(name, stack) for name, stack in _PLAN if not filters or any(word in f"{name}@{stack}" for word in filters)]
    if not plan:
        raise SystemExit(f"No such benchmark. They are: {', '.join(dict(_PLAN))}")
    for name, stack in plan:
        print(f"{name} on {stack}", flush=True)
        suite = suites.Suite(name, Stack.parse(stack), _EXTRAS.get(name, ()))
        python = (suites.with_deepspeed(TODAY, "runs") if name == "sharing_elsewhere:sharded" else suite).python()
        command = [str(python), "-m", "matrix.benchmarks.measure", name]
        variables = environments.variables(threads=None, stack=Stack.parse(stack))
        done = subprocess.run(command, capture_output=True, text=True, env=variables)
        if done.returncode:
            raise SystemExit(done.stderr[-3000:])
        result = json.loads(done.stdout.splitlines()[-1])
        for row in result["rows"]:
            print(
                f"  {row['what']}: {row['figure']}" + (f" (target {row['target']})" if row["target"] else ""),
                flush=True,
            )
        planned = list(map(" ".join, _PLAN))
        # A figure from a stack that has left the plan stays, with that stack's name, until it is measured again.
        saved = {key: old for key, old in load().items() if key in planned or key.split()[0] != name}
        saved[f"{name} {stack}"] = result
        names = [each for each, _ in _PLAN]
        ordered = dict(sorted(saved.items(), key=lambda pair: (names.index(pair[0].split()[0]), pair[0])))
        RESULTS.write_text(
            "{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in ordered.items()) + "\n}\n"
        )
    return 0
