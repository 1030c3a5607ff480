"""ZeRO-3 records the order of a pass by each module's number. TRL takes its hooks off for a rollout, and putting them
back gives every module a new number.

A record that was under way then names modules that no longer exist. It is now dropped, which costs one pass's prefetch.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.zero import coordinator_of


def drop_the_record(call: Call) -> None:
    coordinator = coordinator_of(call.get("model"))
    if coordinator is not None and coordinator.is_record_trace():
        acted(__name__)
        coordinator._invalidate_trace()


FAULT = Fault(
    id="zero-stale-trace",
    kind="crash",
    trigger="Sampling under ZeRO-3 after passes that differ, as with an evaluation or rows without images.",
    setting="ZeRO-3",
    effect="The first pass after a rollout crashes inside DeepSpeed.",
    remedy="DeepSpeed's unfinished record of the modules' order is dropped when the rollout ends.",
    affects={"trl": ">=0.20,<1.5", "deepspeed": ">=0.16"},
    stock_runs=(),
    feature=SEVERAL_RANKS,
    requires=["reentrant-gradients"],
    errors=[ErrorPattern("pop from an empty deque", inside=["partitioned_param_coordinator.py"])],
    fixes=[Wrap("trl.models.utils:add_hooks", prepare=drop_the_record, needs=("model",))],
)
