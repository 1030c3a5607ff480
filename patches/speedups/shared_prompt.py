"""The loss runs each prompt once for every completion, and so do the old and the reference log-probs.

A decoder layer treats each token by itself, apart from attention. So it now gets one row, with each distinct prompt
once and every completion, and its attention function puts the rows together again. No forward is copied. A KV cache
could not serve here, since checkpointed layers drop it.
"""

import sys
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.disabled import disable
from vlfix._engine.records import DECLINED, EachClass, Fault, Wrap
from vlfix._seams import places, sharing
from vlfix._seams.models import Overlay, cache_of, class_of
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.upstream import Module, Tensor
from vlfix.patches.speedups import _decoders
from vlfix.patches.speedups._fold import Fold

ID = "shared-prompt"
_FOR_LAYERS, _FOR_ATTENTION = "vlfix_pass", "vlfix_fold"
_MODELING = "transformers.modeling_utils"


class _Pass:
    def __init__(self, scope: sharing.Scope) -> None:
        self.scope, self.has_looked = scope, False
        self.fold: Fold | None = None


def say_if_unproved(call: Call) -> object:
    if (scope := sharing.current()) and scope.model and (reason := _decoders.has_no_proved_decoder(scope.model)):
        disable(ID, reason)
    return call.run()


def mark_the_pass(call: Call) -> None:
    scope = sharing.current()
    if scope is None or not scope.completion_length or ((cache := cache_of(call)) and cache.get_seq_length()):
        return
    if reason := _decoders.decoder_hazard(call, scope):
        return disable(ID, reason)
    call.kwargs[_FOR_LAYERS] = _Pass(scope)


def _sees_its_completion(layer: Module, mask: Tensor | None, prompt_length: int) -> bool:
    if mask is None or mask.ndim == 2:
        return not getattr(layer.self_attn, "is_causal", True)
    later = mask[:, :, prompt_length - 1, prompt_length:]
    return bool((later > -1e4 if later.is_floating_point() else later).any())


def _fold_for(call: Call, scope: sharing.Scope) -> Fold | None:
    states = _decoders.hidden_states(call)
    prompt_length = states.shape[1] - (scope.completion_length or 0)
    if len(states) == 1 or prompt_length < 2:
        return None
    # Equal states could come from unequal images, whose gradients differ, so the trainer's groups count too.
    if not (repeats := _decoders.repeated_prompts(call, prompt_length, scope.groups)):
        return None
    if _sees_its_completion(call.instance, call.kwargs.get("attention_mask"), prompt_length):
        disable(ID, "a prompt attends to its completion")
        return None
    if not _decoders.hands_keywords_on(class_of(call.instance)):
        disable(ID, "this release's decoder layers pass no keywords to their attention")
        return None
    acted(__name__)
    scope.shared.add(ID)
    return Fold(repeats, prompt_length, states.shape[1], states.device)


def run_folded(call: Call) -> object:
    if (current := call.kwargs.pop(_FOR_LAYERS, None)) is not None and not current.has_looked:
        current.has_looked, current.fold = True, _fold_for(call, current.scope)
    if current is None or current.fold is None:
        return call.run()
    folded, current.fold.was_attended = call.copy(), False
    folded.kwargs |= {name: None for name in _decoders.CACHE_NAMES if name in call.kwargs}  # the loss never reads it
    folded.kwargs[_FOR_ATTENTION] = current.fold
    output = _decoders.run_on(folded, current.fold.fold, current.fold.unfold)
    if current.fold.was_attended:
        return output
    # Each completion has read the ones before it, so the layer runs again on the plain rows.
    disable(ID, "a hook or another library keeps the shared layout from this model's attention")
    return call.run()


class _Backend(str):
    """A name under which an attention module looks up its function, and finds `attend`."""

    module: Module
    fold: Fold
    was_used = False

    def attend(self, _: object, queries: Tensor, keys: Tensor, values: Tensor, *args: Any, **options: Any) -> object:
        self.was_used, name = True, self.module.config._attn_implementation
        mask = args[0] if args else options.pop("attention_mask")
        if name == "eager":
            function = sys.modules[class_of(self.module).__module__].eager_attention_forward
        else:
            function = sys.modules[_MODELING].ALL_ATTENTION_FUNCTIONS[name]

        def stock(*tensors: Tensor) -> Tensor:
            return function(self.module, *tensors, *args[1:], **options)[0]

        in_parts = name == "eager" or getattr(function, "__module__", "").endswith("integrations.sdpa_attention")
        method = self.fold.attend_in_parts if in_parts else self.fold.attend_whole
        return method(stock, queries, keys, values, mask), None


def attend_by_row(call: Call) -> object:
    if (fold := call.kwargs.pop(_FOR_ATTENTION, None)) is None:
        return call.run()
    backend = _Backend("sdpa")
    backend.module, backend.fold = call.instance, fold
    call.args[0] = Overlay(backend.module, config=Overlay(backend.module.config, _attn_implementation=backend))
    output = call.run()
    fold.was_attended = backend.was_used
    return output


def look_up(call: Call) -> object:
    return call.args[1].attend if isinstance(call.args[1], _Backend) else DECLINED


FAULT = Fault(
    id=ID,
    kind="speed-up",
    trigger="Scoring several completions of a prompt in one micro-batch.",
    effect="The loss, and the old and reference log-probs, run a prompt once for each completion.",
    remedy="Each distinct prompt passes through the decoder once, and its completions attend to it.",
    affects=sharing.RELEASES,
    requires=sharing.REQUIRES,
    trainers=sharing.TRAINERS,
    fixes=[
        *sharing.FOLLOW,
        AtTrainer("scoring", around=say_if_unproved, place=places.Scoring.SHARED_PROMPT),
        AtTrainer("hidden states", around=say_if_unproved, place=places.Scoring.SHARED_PROMPT),
        *_decoders.at_decoder(mark_the_pass, run_folded, place=places.Forward.SHARED_PROMPT),
        EachClass("forward", where=_decoders.is_attention, around=attend_by_row, place=places.Forward.SHARED_PROMPT),
        Wrap(f"{_MODELING}:AttentionInterface.__getitem__", split=look_up),
    ],
)
