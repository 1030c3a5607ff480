"""What this thread is in the middle of. It tells a fix on a model or a processor who is calling.

The trainer keeps its real objects that way, and other threads that share them see nothing.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vlfix._seams.upstream import Device, Module, Tensor, Trainer

if TYPE_CHECKING:
    from vlfix._seams.sharing import Scope
    from vlfix._seams.trainers.rollout import Rollout
    from vlfix.patches.labels.assistant_mask import Rendering
    from vlfix.patches.runs.accumulation_weights import Means
    from vlfix.patches.runs.head_scale import Heads
    from vlfix.patches.runs.saved_names import Loading


class Context(threading.local):
    rollout: "Rollout | None" = None
    """It is None while a reward runs, since what a reward does with the model or the processor is the user's."""
    sharing: "Scope | None" = None
    """Where the speed-ups may act."""
    batching: Trainer | None = None
    """The trainer that is cutting its rollout into micro-batches."""
    heads: "Heads | None" = None
    """While a loss on hidden states runs."""
    means: "Means | None" = None
    """While the loss of one of a step's micro-batches is worked out."""
    tower_inputs: list[Tensor] | None = None
    """The input of each layer, while Mllama's tower runs."""
    head_device: "Device | None" = None
    """While TRL's fused forward runs on a model that is split over devices."""
    sharded_head: Module | None = None
    """While a trainer works out a loss under FSDP."""
    media_markers: tuple[int | None, int | None] = (None, None)
    """The placeholders for an image and for a video, of the model whose `generate` is running."""
    finished_model: Module | None = None
    """The model whose `generate` is done on this rank, and waits for the other ranks."""
    loading: "Loading | None" = None
    """While transformers 5 loads a VLM's weights."""
    rendering: "Rendering | None" = None
    """While a processor is asked for the mask of the assistant's tokens."""
    labels_are_aligned: "Tensor | bool" = False
    """While a model runs that has already put each label beside the logits that predict it."""
    mask_lead: int | None = None
    """How much longer than the ids its mask was then. A prompt that is given as embeddings has no ids."""
    mixture_marks: contextlib.ExitStack | None = None
    """While a trainer is built that has a `router_aux_loss_coef` of the user's own."""
    row_number: int | None = None
    """While `preview` or `scan` reads that row, so that an error need not search the dataset for it."""

    @contextlib.contextmanager
    def having(self, **values: object) -> Iterator[None]:
        """Sets these fields for the length of a block."""
        outer = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(outer)


context = Context()
