"""transformers 5.4 and 5.5 save a VLM's weights under names such as `model.language_model.visual`, and load them so.

Other releases cannot place those names. They log the weights as missing, and go on with random ones. `load_adapter`
misses an adapter's weights in the same way, where a release has moved their modules or maps their names twice.
"""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._engine.releases import matches
from vlfix._seams.context import context
from vlfix._seams.models import is_model
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.redeeming import names_media
from vlfix._seams.upstream import Trainer
from vlfix.patches.runs._saved_weights import without_containers

_LOADER = "transformers.core_model_loading"


def _bare(name: str) -> tuple[str, ...]:
    return without_containers(name.removeprefix("base_model."))


def _unambiguous(names: Iterable[str]) -> dict[tuple[str, ...], str]:
    bare = {name: _bare(name) for name in names}
    counts = Counter(bare.values())
    return {form: name for name, form in bare.items() if counts[form] == 1}


class Loading:
    """The names on both sides of one load. They are read only once a weight has found no place."""

    def __init__(self, call: Call) -> None:
        self._model, self._saved = call.get("model"), list(call.get("state_dict"))

    @functools.cached_property
    def homes(self) -> dict[tuple[str, ...], str]:
        return _unambiguous(self._model.state_dict())

    @functools.cached_property
    def movable(self) -> set[str]:
        """A text model's checkpoint is left to stock, since whoever loads it into a VLM has a plan of their own."""
        is_a_vlms = any("language_model." in name or ".lora_" in name for name in self._saved)
        return set(_unambiguous(self._saved).values()) if is_a_vlms else set()


def note_the_load(call: Call) -> object:
    cls = type(call.get("model"))
    with context.having(loading=Loading(call) if is_model(cls) and names_media(cls) else None):
        return call.run()


def find_its_place(call: Call, result: Any) -> object:
    loading, key, places = context.loading, call.get("source_key"), call.get("meta_state_dict")
    if loading is None or places is None or result[0] in places or key in places or key not in loading.movable:
        return result
    if (home := loading.homes.get(_bare(result[0]))) is None:
        return result
    acted(__name__)
    return home, *result[1:]


def _was_saved_by_those(trainer: Trainer, _: object) -> bool:
    saved_by = getattr(bare_model(trainer).config, "transformers_version", None)
    return bool(saved_by) and matches({"transformers": ">=5.4,<5.6"}, {"transformers": saved_by})


FAULT = Fault(
    id="saved-names",
    kind="wrong",
    trigger="Loading a VLM that transformers 5.4 or 5.5 saved, or loading its adapter with load_adapter.",
    setting="weights that 5.4 or 5.5 saved",
    effect="Saved weights are logged as missing, and the model runs with random ones, or without its adapter.",
    remedy="Each such weight is loaded into the one whose name differs only in its containers.",
    affects={"transformers": ">=5.0"},
    harms=Subject.sees_images,
    stock_runs=(),
    evidence=_was_saved_by_those,
    fixes=[
        Wrap(f"{_LOADER}:convert_and_load_state_dict_in_model", around=note_the_load, needs=("model", "state_dict")),
        Wrap(f"{_LOADER}:rename_source_key", after=find_its_place, needs=("source_key", "meta_state_dict")),
    ],
)
