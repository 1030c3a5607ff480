"""Lets a rank without images take part when the others gather theirs for TRL's log."""

from collections.abc import Callable, Iterable

from vlfix._engine.call import Call
from vlfix._seams import places
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import sees_images
from vlfix._seams.trainers.planning import PLAN
from vlfix._seams.trainers.ranks import from_all_ranks
from vlfix._seams.trainers.rollout import current_rollout
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Trainer


class ImageLog(list[object]):
    """Takes the log's place for one rollout. It stays empty on a rank that has not gathered."""

    is_gathering = False
    held_back: list[object] | None = None
    """This rank's images, where a fix has put their gather off."""

    @property
    def extend(self) -> Callable[[Iterable[object]], None]:
        # TRL writes `log.extend(gather_object(images))`, and Python looks `extend` up first.
        self.is_gathering = True
        return self._extend

    def _extend(self, images: Iterable[object]) -> None:
        self.is_gathering = False
        super().extend(images)


def all_ranks_log_images(trainer: Trainer) -> bool:
    state = state_of(trainer)
    return (state.has_image_column or "image" in state.kinds) and getattr(trainer, "log_multimodal", True)


def _join_the_gather(call: Call) -> object:
    """Gathers at the rollout's end on each rank that has not done so. The others would wait for it for ever."""
    trainer, rollout = call.instance, current_rollout(call.instance)
    log = getattr(trainer, "_logs", {}).get("images")  # a subclass with its own constructor may keep no log
    if log is None or rollout is None or trainer.accelerator.num_processes == 1 or not sees_images(trainer):
        return call.run()
    gathered: list[object]
    trainer._logs["images"] = rollout.image_log = gathered = ImageLog()
    try:
        batch = call.run()
    finally:
        trainer._logs["images"] = log
    if not gathered and all_ranks_log_images(trainer):
        gathered = from_all_ranks(trainer, rollout.image_log.held_back or [[] for _ in call.get("inputs")])
        gathered = gathered if state_of(trainer).has_image_column or any(gathered) else []
    log.extend(gathered)
    return batch


JOIN_THE_IMAGE_LOG = (
    *PLAN,
    AtTrainer("rollout", reads=("_logs",), around=_join_the_gather, place=places.AtRollout.IMAGE_LOG),
)
