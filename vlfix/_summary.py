"""Says, when training ends, which fixes have acted."""

from vlfix._engine import registry, selection
from vlfix._engine.messages import announce
from vlfix._engine.records import bookkeeping
from vlfix._seams import places
from vlfix._seams.run import at_event
from vlfix._seams.upstream import Trainer


def _say_what_acted(_: Trainer) -> None:
    counts = {fault.id: fault.acted for fault in selection.status()}
    lines = [
        f"  {fault.id} ({count} call{'s' * (count > 1)}): {fault.remedy if fault.kind == 'speed-up' else fault.effect}"
        for fault in registry.faults()
        if (count := counts[fault.id])
    ]
    heading = "these fixes have acted. Each line says what its fault does where it strikes:"
    announce("\n".join([heading, *lines]) if lines else "no fix has acted in this run.")


RECORD = bookkeeping("the summary", at_event("on_train_end", _say_what_acted, places.Run.WHAT_ACTED))
