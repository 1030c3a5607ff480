"""vLLM samples a vision marker, and the loss then looks for an image that is not there.

Where TRL has a guard of its own, a user's `logit_bias` replaces it. This one is merged with the user's.
"""

import copy
from collections.abc import Mapping
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault
from vlfix._seams import errors, places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.markers import markers_of
from vlfix._seams.trainers.rollout import Rollout
from vlfix._seams.trainers.specs import VLLM
from vlfix._seams.trainers.state import announce_once, state_of
from vlfix._seams.vllm import at_the_client, at_the_engine

_LOWEST_BIAS = -100.0


def _with_markers(rollout: Rollout, bias: Mapping[Any, float] | None) -> Any:
    trainer, state = rollout.trainer, state_of(rollout.trainer)
    if not (state.kinds or state.has_image_column or getattr(trainer, "tools", None)):
        return bias
    given = {int(token): value for token, value in (bias or {}).items()}  # a config file has them as text
    if not (added := [marker for marker in markers_of(trainer) if marker not in given]):
        return bias
    acted(__name__)
    announce_once(trainer, f"vLLM will not sample the vision markers {added}; skip vllm-markers to allow them")
    return given | dict.fromkeys(added, _LOWEST_BIAS)


def in_the_engine(rollout: Rollout, call: Call) -> object:
    def biased(settings: Any) -> object:
        settings = copy.copy(settings)
        settings.logit_bias = _with_markers(rollout, settings.logit_bias)
        return settings

    if (given := call.get("sampling_params")) is not None:
        call.set("sampling_params", list(map(biased, given)) if isinstance(given, list | tuple) else biased(given))
    return call.run()


def in_the_request(rollout: Rollout, call: Call) -> object:
    options = call.get("generation_kwargs") or {}
    if not (bias := _with_markers(rollout, options.get("logit_bias"))):
        return call.run()
    if not call.accepts("images"):
        call.set("generation_kwargs", {**options, "logit_bias": bias})
        return call.run()
    # TRL's own server leaves JSON's keys as text. Its worker dies on them, and the request is never answered.
    if options.get("logit_bias"):
        raise ValueError(
            "vlfix: this TRL's vLLM server hangs on a logit_bias. Use bad_words or allowed_token_ids in "
            'generation_kwargs, or vllm_mode="colocate".'
        )
    words = rollout.trainer.processing_class.tokenizer.convert_ids_to_tokens(list(bias))
    call.set("generation_kwargs", {**options, "bad_words": [*(options.get("bad_words") or ()), *filter(None, words)]})
    return call.run()


FAULT = Fault(
    id="vllm-markers",
    kind="crash",
    trigger="Sampling with vLLM until the policy happens to draw an image or video marker.",
    effect="A sampled placeholder crashes the run, perhaps days in.",
    remedy="Those tokens are suppressed, beside the user's own bias.",
    affects={"trl": ">=0.20", "vllm": ">=0.10"},
    feature=VLLM,
    harms=Subject.sees_images,
    requires=["vllm-prompts"],
    errors=[
        ErrorPattern(errors.IMAGE_TOKENS, unless=lambda tokens, features: tokens < features),
        ErrorPattern(
            errors.IMAGE_COUNTS, near=errors.IN_SCORING, sizes=lambda tokens, features: 0 < tokens - features < 16
        ),
    ],
    fixes=[*at_the_engine(in_the_engine, places.Vllm.MARKERS), *at_the_client(in_the_request, places.Vllm.MARKERS)],
)
