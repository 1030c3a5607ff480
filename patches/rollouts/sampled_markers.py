"""The policy samples a vision marker, and the loss then looks for an image that is not there.

Where TRL has a guard of its own, a user's `suppress_tokens` replaces it. This one is merged with the user's.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault
from vlfix._seams import errors, places
from vlfix._seams.generate import with_settings
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.markers import markers_of
from vlfix._seams.trainers.parts import sees_images
from vlfix._seams.trainers.rollout import Rollout, at_sampling
from vlfix._seams.trainers.state import announce_once, state_of


def _may_see_images(rollout: Rollout, call: Call) -> bool:
    """Says whether this run may have images. Without any, a marker is a token like another."""
    trainer, state = rollout.trainer, state_of(rollout.trainer)
    has_pixels = any("pixel" in name and value is not None for name, value in call.kwargs.items())
    state.may_see_images |= has_pixels or state.has_image_column or bool(getattr(trainer, "tools", None))
    return sees_images(trainer) and state.may_see_images


def suppress_markers(rollout: Rollout, call: Call) -> None:
    if not _may_see_images(rollout, call):
        return
    defaults = getattr(call.instance, "generation_config", None)
    lists = (
        call.get("suppress_tokens"),
        call.get("generation_config").suppress_tokens,
        getattr(defaults, "suppress_tokens", None),
    )
    suppressed = next((each for each in lists if each is not None), ())
    if not (added := [marker for marker in markers_of(rollout.trainer) if marker not in suppressed]):
        return
    acted(__name__)
    announce_once(
        rollout.trainer, f"rollouts will not sample the vision markers {added}; skip sampled-markers to allow them"
    )
    if lists[0] is None:
        with_settings(call, suppress_tokens=[*suppressed, *added])
    else:
        call.set("suppress_tokens", [*suppressed, *added])


FAULT = Fault(
    id="sampled-markers",
    kind="crash",
    trigger="Training until the policy happens to sample an image or video marker.",
    setting="a sampled placeholder",
    effect="A sampled image placeholder or vision-start token crashes the run, perhaps days in.",
    remedy="Those tokens are suppressed in rollouts, beside the user's own list.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    errors=[
        ErrorPattern(errors.IMAGE_TOKENS, unless=lambda tokens, features: tokens < features),
        ErrorPattern(
            errors.IMAGE_COUNTS, near=errors.IN_SCORING, sizes=lambda tokens, features: 0 < tokens - features < 16
        ),
        ErrorPattern(errors.OUT_OF_BOUNDS, inside=errors.IN_POSITIONS, sizes=lambda index, _, size: index == size),
        ErrorPattern(
            "shape mismatch: value tensor of shape [3, 339] cannot be broadcast to indexing result of shape [3, 336]",
            inside=errors.IN_POSITIONS,
            sizes=lambda axes, placed, _, tokens: axes == 3 and placed > tokens,
        ),
    ],
    upstream=["https://github.com/StarsfieldAI/R1-V/issues/91"],
    fixes=[*at_sampling(suppress_markers, places.Generate.MARKERS)],
)
