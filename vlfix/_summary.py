"""Says, when training ends, which fixes have acted."""

from vlfix._engine import registry, selection
from vlfix._engine.messages import announce
from vlfix._engine.records import bookkeeping
from vlfix._seams import places
from vlfix._seams.run import at_event
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Trainer


def _say_what_was_spared(trainer: Trainer) -> None:
    state = state_of(trainer)
    if any(fault.kind == "speed-up" for fault in selection.patched_faults()) and state.work_due:
        tokens, images = (state.work_spared[kind] / max(state.work_due[kind], 1) for kind in ("tokens", "images"))
        announce(f"the speed-ups left {tokens:.0%} of the tokens and {images:.0%} of the images uncomputed.")
    state.work_due.clear()
    state.work_spared.clear()


def _say_what_acted(trainer: Trainer) -> None:
    counts = {fault.id: fault.acted for fault in selection.status()}
    lines = [
        f"  {fault.id} ({count} call{'s' * (count > 1)}): {fault.remedy if fault.kind == 'speed-up' else fault.effect}"
        for fault in registry.faults()
        if (count := counts[fault.id])
    ]
    heading = "these fixes have acted. Each line says what its fault does where it strikes:"
    announce("\n".join([heading, *lines]) if lines else "no fix has acted in this run.")
    _say_what_was_spared(trainer)


RECORD = bookkeeping("the summary", at_event("on_train_end", _say_what_acted, places.Run.WHAT_ACTED))
