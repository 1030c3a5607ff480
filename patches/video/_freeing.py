"""Frees a clip's frames after their last use. Without this they last until the next rollout, and no number changes."""

from typing import Any

from vlfix._engine.call import Call
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.clips import Clip
from vlfix._seams.trainers.samples import source_of
from vlfix._seams.trainers.state import state_of


def _clips_of(stub: tickets.Stub) -> list[Clip]:
    return [video for video in map(source_of, stub.sample.media("video")) if isinstance(video, Clip)]


def free_after_the_last_loss(call: Call, loss: Any) -> object:
    trainer = call.instance
    uses = getattr(trainer, "num_iterations", 1) if trainer.model.training else 1
    stubs = state_of(trainer).latest_stubs.get(trainer.model.training, ())
    needed = {id(clip) for stub in stubs if stub.times_in_a_loss < uses for clip in _clips_of(stub)}
    for clip in [clip for stub in stubs for clip in _clips_of(stub) if id(clip) not in needed]:
        clip.free()
    return loss
