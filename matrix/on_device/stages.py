"""The checks, in stages. The most telling come first."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vlfix._engine import registry
from vlfix._seams.trainers.specs import SEVERAL_RANKS, VLLM

from ..cells import Cell
from . import measuring, runs, speed

FOUNDING = ("rollout-checkpointing", "checkpoint-replay", "merger-mismatch", "packed-samples", "rollout-uneven-ranks")
FAMILIES = ("qwen2_5_vl", "qwen3_vl", "gemma3", "idefics3")
_IN_BF16_ALREADY = ("flash-precision", "quantised-inputs", "tower-precision")
"""They compare with fp32, which they would not get under autocast."""
_ROUNDINGS, _GENERATED_RUNS = 2.0, 24


@dataclass(frozen=True)
class Check:
    name: str
    make: Callable[[], list[Cell]]
    packages: tuple[str, ...] = ()
    needs_a_gpu: bool = False
    is_apart: bool = False
    """It changes its process for good, so it shares that with no other check."""
    is_a_rank: bool = False


def _run(name: str, measure: Callable[..., float], *arguments: object, tolerance: float = 1e-3, **needs: Any) -> Check:
    packages = ("trl", *needs.pop("packages", ()), *["deepspeed"] * ("ZeRO" in name))
    make = functools.partial(measuring.patched_run, functools.partial(measure, *arguments), tolerance)
    return Check(name, make, packages, **needs)


def _probes(faults: Sequence[str], in_bf16: bool = False) -> list[Check]:
    label = ", bf16" * in_bf16
    return [Check(fault + label, functools.partial(measuring.both_sides, fault, in_bf16)) for fault in faults]


def _steps() -> list[Check]:
    found = []
    for family in FAMILIES:
        found.append(_run(f"{family}, fp32", runs.one_step, family))
        for precision in ("autocast", "bf16"):
            name, step = f"{family}, {precision}, with verify", (runs.verified_step, family, precision)
            found.append(_run(name, *step, tolerance=_ROUNDINGS))
            if family != "gemma3":
                found.append(_run(f"{name} and torch's flash kernel", *step, True, tolerance=_ROUNDINGS))
    return [
        *found,
        _run("gemma3 with flash attention is refused", runs.flash_is_refused, "gemma3"),
        _run("verify in fp16", runs.verified, "sdpa", "", "float16", tolerance=0.03, needs_a_gpu=True),
        _run("verify with flash-attn", runs.verified, "flash_attention_2", tolerance=0.2, packages=["flash_attn"]),
        _run("with Liger", runs.with_liger, packages=["liger_kernel"], needs_a_gpu=True, is_apart=True),
        _run("vLLM's log-probs", runs.with_vllm, tolerance=0.03, packages=["vllm"], is_apart=True),
    ]


def _on_one_rank() -> list[Check]:
    rank = functools.partial(_run, is_apart=True, is_a_rank=True)
    return [
        *(rank(f"{each}, {name}", runs.sharded_step, each, name) for each in FAMILIES for name in ("ZeRO-3", "FSDP2")),
        rank("verify under zero.Init and ZeRO-3", runs.verified, "sdpa", "ZeRO-3", tolerance=0.2),
        *(rank(f"a resume, {name}", runs.resumed, name) for name in ("ZeRO-3", "FSDP2")),
    ]


def _on_two_ranks() -> list[Check]:
    run, found = functools.partial(_run, is_apart=True), []
    for name in ("DDP", "ZeRO-2", "ZeRO-3", "FSDP1", "FSDP2"):
        found.append(run(f"two ranks, {name}, fp32", runs.two_ranks, name))
        found.append(run(f"two ranks, {name}, LoRA in bf16", runs.two_ranks, name, True, tolerance=_ROUNDINGS))
    return found + [run(f"two ranks, {name}, speed-ups", runs.two_ranks_sharing, name) for name in ("ZeRO-3", "FSDP2")]


def stages() -> dict[str, list[Check]]:
    others = [fault for fault in registry.faults() if fault.id not in FOUNDING]
    apart = [fault.id for fault in others if fault.feature in (SEVERAL_RANKS, VLLM)]
    plain = [fault.id for fault in others if fault.id not in apart]
    return {
        "founding": _probes(FOUNDING) + _probes(FOUNDING[:-1], in_bf16=True),  # the last starts ranks of its own
        "steps": _steps(),
        "probes": _probes(plain),
        "probes-bf16": _probes([fault for fault in plain if fault not in _IN_BF16_ALREADY], in_bf16=True),
        "runs": [
            Check(f"generated run {number}", functools.partial(measuring.generated_run, number), ("trl",))
            for number in range(_GENERATED_RUNS)
        ],
        "sharded": _on_one_rank(),
        "speed": [
            Check(
                f"seconds and peak memory, {name}", functools.partial(speed.of_a_recipe, name), ("trl",), is_apart=True
            )
            for name in ("trl", "unsloth", "vlm_r1", "geo3k")
        ],
        "two-ranks": _on_two_ranks(),
        "probes-apart": _probes(apart),
    }
