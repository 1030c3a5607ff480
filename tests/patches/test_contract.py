"""What every fault's fix must do, on a stack that has the fault."""

import random

import pytest
from stacks import affected

import vlfix
from vlfix._engine import registry
from vlfix._lab import doctor
from vlfix._lab.verdicts import OK

# Their probes run in other processes, or end in a refusal, so this process counts no call.
UNCOUNTED = {"checkpointing-mode", "head-scale", "imageless-rank", "rollout-uneven-ranks", "tower-precision"}
UNCOUNTED |= {"sharded-adapters", "sharded-reference", "unused-tower", "offline-imageless-rank"}
UNCOUNTED |= {"absent-layers", "resume-optimizer", "sharded-head", "uneven-tool-calls", "zero-accumulation"}
UNCOUNTED |= {"zero-direct-reads", "zero-embeddings", "zero-experts", "zero-recorded-states", "zero-stale-trace"}


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("fault") or list(filter(affected, registry.modules()))
    metafunc.parametrize("fault", [f for f in registry.faults() if f.id in chosen], ids=lambda fault: fault.id)


def bad(cases):
    return ((case, outcome) for case in cases if (outcome := doctor.measure(case)).is_bad)


def test_its_first_failing_case(fault):
    with doctor.test_bench():
        witness, _ = next(bad(doctor.cases_of(fault)), (None, None))
        assert witness, "stock passes the probe"

        vlfix.apply(only=[fault.id, *fault.requires], strict=True)
        assert doctor.measure(witness).verdict == OK, "it needs another fix, which `requires` does not name"
        assert (
            vlfix.status()[fault.id].acted or fault.kind == "guard" or fault.feature == "vLLM" or fault.id in UNCOUNTED
        )

        vlfix.apply(strict=True, speedups=fault.kind == "speed-up")
        assert doctor.measure(witness).verdict == OK

        vlfix.undo()
        assert doctor.measure(witness).is_bad


@pytest.mark.slow
def test_alone_skipped_shuffled_and_undone(fault):
    with doctor.test_bench():
        cases = doctor.cases_of(fault)
        shown = [case for case, _ in bad(cases)]
        assert shown, "stock passes the probe"

        vlfix.apply(only=[fault.id, *fault.requires], strict=True)
        assert list(bad(shown)) == [], "it needs another fix, which `requires` does not name"

        vlfix.undo()
        others = list(filter(affected, registry.modules()))
        random.Random(fault.id).shuffle(others)
        for name in others:
            vlfix.apply(only=[name], strict=True)
        assert list(bad(cases)) == []

        vlfix.apply(skip=[fault.id])
        witness, _ = next(bad(shown), (None, None))
        assert witness, "the probe passes without this fix, so it shows another fault"

        vlfix.undo()
        assert doctor.measure(witness).is_bad
