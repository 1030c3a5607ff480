"""The probe of checkpoint-replay."""

import functools
from collections.abc import Iterator

from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)

from vlfix._lab.case import Case, case, relative_gap
from vlfix._lab.families import present
from vlfix._lab.models import backward, build, logits
from vlfix._lab.samples import padded, two_prompts
from vlfix._seams.upstream import Module


def wrap_decoder_layers(model: Module, reentrant: bool) -> None:
    """Wraps each decoder layer, as FSDP's activation checkpointing does."""
    kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    wrap = functools.partial(checkpoint_wrapper, checkpoint_impl=kind)
    apply_activation_checkpointing(model, wrap, lambda module: type(module).__name__.endswith("DecoderLayer"))


def _replayed(family: str, mode: str) -> float:
    prompts = two_prompts(family)
    # With padding a replay crashes, and without it a reentrant one goes wrong in silence.
    batch = prompts[0].inputs if mode == "reentrant" else padded(prompts)
    model = build(family)
    right = backward(model, logits(model, batch)[:, -3:])
    model = build(family)
    wrap_decoder_layers(model, mode == "reentrant")
    return relative_gap(backward(model, logits(model, batch, use_cache=None)[:, -3:]), right)


def cases() -> Iterator[Case]:
    for family in present("mllama", "qwen2_vl", "idefics3", "llava"):
        yield case(_replayed, family, "plain")
    yield case(_replayed, "llava", "reentrant")
