"""The policy samples a vision marker, and the loss then looks for an image that is not there.

Where TRL has a guard of its own, a user's `suppress_tokens` replaces it. This one is merged with the user's.
"""

from vlfix._engine.call import Call
from vlfix._engine.messages import announce
from vlfix._engine.records import Fault, Signature
from vlfix._seams import errors
from vlfix._seams.generate import MARKERS, with_settings
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.adapters import sees_images, state_of
from vlfix._seams.trainers.markers import markers_of
from vlfix._seams.trainers.rollout import Rollout, at_sampling


def _may_see_images(rollout: Rollout, call: Call) -> bool:
    """Without any, a marker is a token like another."""
    trainer = rollout.trainer
    has_pixels = any("pixel" in name and value is not None for name, value in call.kwargs.items())
    if has_pixels or state_of(trainer).has_image_column or getattr(trainer, "tools", None):
        state_of(trainer).notes["sampled-markers images"] = True
    return sees_images(trainer) and "sampled-markers images" in state_of(trainer).notes


def suppress_markers(rollout: Rollout, call: Call) -> None:
    if not _may_see_images(rollout, call):
        return
    defaults = getattr(call.instance, "generation_config", None)
    lists = (
        call.get("suppress_tokens"),
        call.get("generation_config").suppress_tokens,
        getattr(defaults, "suppress_tokens", None),
    )
    own = next((each for each in lists if each is not None), ())
    if not (added := [marker for marker in markers_of(rollout.trainer) if marker not in own]):
        return
    if state_of(rollout.trainer).is_first("sampled-markers told"):
        announce(f"rollouts will not sample the vision markers {added}; skip sampled-markers to allow them")
    if lists[0] is None:
        with_settings(call, suppress_tokens=[*own, *added])
    else:
        call.set("suppress_tokens", [*own, *added])


FAULT = Fault(
    id="sampled-markers",
    kind="crash",
    trigger="Training until the policy happens to sample an image or video marker.",
    effect="A sampled image placeholder or vision-start token crashes the run, perhaps days in.",
    remedy="Those tokens are suppressed in rollouts, beside the user's own list.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_pictures,
    errors=[
        errors.IMAGE_TOKENS,
        Signature(
            errors.IMAGE_COUNTS, near=errors.IN_SCORING, sizes=lambda tokens, features: 0 < tokens - features < 16
        ),
        Signature(errors.OUT_OF_BOUNDS, inside=errors.IN_POSITIONS, sizes=lambda index, _, size: index == size),
        Signature(
            "shape mismatch: value tensor of shape [3, 339] cannot be broadcast to indexing result of shape [3, 336]",
            inside=errors.IN_POSITIONS,
            sizes=lambda axes, placed, _, tokens: axes == 3 and placed > tokens,
        ),
    ],
    upstream=["https://github.com/StarsfieldAI/R1-V/issues/91"],
    fixes=[*at_sampling(suppress_markers, MARKERS)],
)
