"""transformers 4.57 initialises a module again unless each of its buffers was loaded, also one that is never saved.

Gemma's embeddings have such a buffer. Under ZeRO-3 their weight is empty by then, and has no row for the pad token.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams.models import submodules
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.upstream import Module


def _with_unsaved_buffers(model: Module) -> list[Module]:
    embeddings = [part for part in submodules(model) if vars(part).get("padding_idx") is not None]
    return [part for part in embeddings if "weight" in part._parameters and part._non_persistent_buffers_set]


def count_the_buffers_as_loaded(call: Call) -> None:
    for embeddings in [part for part in _with_unsaved_buffers(call.instance) if hasattr(part.weight, "ds_id")]:
        acted(__name__)
        for name in embeddings._non_persistent_buffers_set:
            getattr(embeddings, name)._is_hf_initialized = True


def _has_such_embeddings(subject: Subject) -> bool:
    return bool(_with_unsaved_buffers(subject.model))


FAULT = Fault(
    id="zero-embeddings",
    kind="crash",
    trigger="Loading Gemma 3 under ZeRO-3, as the trainer does for a model's name or for its reference model.",
    setting="ZeRO-3",
    effect="Loading crashes, on an index into the embeddings' empty weight.",
    remedy="Embeddings whose weight is in the checkpoint are not initialised.",
    affects={"transformers": ">=4.57,<5", "deepspeed": ">=0.9"},
    harms=_has_such_embeddings,
    feature=SEVERAL_RANKS,
    errors=[
        ErrorPattern(
            "index 256 is out of bounds for dimension 0 with size 0", inside=["_init_weights"], needs_a_traceback=True
        )
    ],
    fixes=[
        Wrap(
            "transformers.modeling_utils:PreTrainedModel._initialize_missing_keys", prepare=count_the_buffers_as_loaded
        )
    ],
)
