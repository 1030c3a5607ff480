"""Says, when training ends, which fixes have acted."""

from vlfix._engine import registry, selection
from vlfix._engine.call import Call
from vlfix._engine.messages import announce
from vlfix._engine.records import Wrap, bookkeeping
from vlfix._seams import places
from vlfix._seams.training import TRAINER


def _say_what_acted(_: Call, result: object) -> object:
    counts = {fault.id: fault.acted for fault in selection.status()}
    lines = [
        f"  {fault.id} ({count} call{'s' * (count > 1)}): {fault.remedy if fault.kind == 'speed-up' else fault.effect}"
        for fault in registry.faults()
        if (count := counts[fault.id])
    ]
    heading = "these fixes have acted. Each line says what its fault does where it strikes:"
    announce("\n".join([heading, *lines]) if lines else "no fix has acted in this run.")
    return result


RECORD = bookkeeping("the summary", Wrap(f"{TRAINER}.train", after=_say_what_acted, place=places.Train.WHAT_ACTED))
