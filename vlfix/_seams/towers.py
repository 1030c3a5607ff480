"""A model's towers, and whether they ran."""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vlfix._seams.forward import is_compiling
from vlfix._seams.models import class_of, is_model, submodules, takes, token_id
from vlfix._seams.trainers.redeeming import inputs_taken, names_media
from vlfix._seams.trainers.samples import KINDS
from vlfix._seams.trainers.tickets import are_tickets
from vlfix._seams.upstream import Module, Tensor

VISION, SOUND = frozenset(("image", "video")), frozenset(("audio",))
"""The kinds of media that each kind of tower takes."""
_OF_SOUND = re.compile("audio|input_features|input_values")
_BESIDE_MEDIA = re.compile("mask|position|_ids$|labels|past_key|^cache")
_OPENING_MARKERS = ("vision_start", "boi", "boa", "audio_start")


def tower_for(kind: str) -> frozenset[str]:
    return SOUND if kind in SOUND else VISION


def kinds_taken(model: Module) -> frozenset[str]:
    """Returns the kinds of media for which the model has a tower."""
    names = inputs_taken(model)
    configs = [part.config for part in submodules(model) if is_model(type(part)) and "config" in vars(part)]

    def is_built(name: str) -> bool:  # Gemma 4's class takes sound, and its larger checkpoints have no tower for that
        return not configs or getattr(configs[0], name, True) is not None

    sees = any("pixel" in name or "image" in name for name in names) and is_built("vision_config")
    hears = any(map(_OF_SOUND.search, names)) and is_built("audio_config")
    return frozenset[str]().union(*(tower for tower, has_it in ((VISION, sees), (SOUND, hears)) if has_it))


@functools.lru_cache(1024)
def _may_name_media(key: str) -> bool:
    return not _BESIDE_MEDIA.search(key)


def _dense_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the pixels, sounds, features and embeddings among a call's inputs, each with the keys that lead to it."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            if not isinstance(inner, int | None) and _may_name_media(str(key)):
                yield from _dense_tensors(inner, f"{name} {key}")
    elif isinstance(value, list | tuple):
        yield from _dense_tensors(value[0], name) if value else ()
    elif getattr(value, "ndim", 0) > 1 and ("pixel" in name or getattr(value, "is_floating_point", bool)()):
        yield name, value


def _hears(tower: Module) -> bool:
    return any(map(_OF_SOUND.search, (type(tower).__name__.lower(), *inputs_taken(tower))))


def _innermost(models: list[Module]) -> list[Module]:
    return [model for model in models if set(models).isdisjoint(submodules(model)[1:])]


class Sight:
    """What a model has been shown since the last `clear`. It reads no tensor until it is asked about placeholders."""

    def __init__(self, model: Module) -> None:
        self.kinds = kinds_taken(model)
        models = [part for part in submodules(model) if is_model(type(part))]
        readers = [part for part in models if takes(class_of(part), "forward", "input_ids")]
        # A fused head or Liger's loss calls the innermost model that takes media, and never the outer one.
        self._backbones = _innermost([part for part in readers if names_media(class_of(part))])
        self._decoders = [part for part in _innermost(readers) if self._backbones and part not in self._backbones]
        towers = [part for part in models if set(readers).isdisjoint(submodules(part))]
        self._towers = {tower: SOUND if _hears(tower) else VISION for tower in towers}
        self._embeddings = None
        with contextlib.suppress(AttributeError, IndexError, NotImplementedError):
            self._embeddings = self._backbones[0].get_input_embeddings()
        self._configs = [part.config for part in readers]
        self._has_a_video_input = any("video" in name for name in inputs_taken(model))
        self.clear()

    def clear(self) -> None:
        self._shown: set[str] = set()
        self._encoded: set[str] = set()
        """What the towers that have run since the last pass can take. That pass will say which it was."""
        self._passes: dict[bool, list[tuple[Tensor | None, set[str]]]] = {True: [], False: []}
        """Each pass's ids and kinds of media, by whether it went through the backbone."""
        self._embedded: tuple[Any, int, Tensor | None] = (lambda: None, 0, None)
        self._given: set[str] = set()

    @property
    def shown(self) -> set[str]:
        """The kinds that a tower has encoded, or that the model was given, in any pass."""
        return self._shown | self._encoded

    @property
    def passes(self) -> list[tuple[Tensor | None, set[str]]]:
        return self._passes[True] or self._passes[False]

    @contextlib.contextmanager
    def watching(
        self, needs_gradients: bool, wrapped: Module | None = None, at_a_tower: Callable[[], object] = bool
    ) -> Iterator[None]:
        """Records the model's passes. `wrapped` is the model as the trainer calls it."""
        # No hook inside a compiled model can note anything, so its wrapper stands for the backbone.
        outermost = [wrapped, *wrapped._modules.values()] if wrapped is not None and self._backbones else []
        backbones = [*self._backbones, *(part for part in outermost if "_orig_mod" in getattr(part, "_modules", ()))]
        with contextlib.ExitStack() as stack:
            for tower, kinds in self._towers.items():
                stack.enter_context(
                    tower.register_forward_pre_hook(functools.partial(self._note_a_tower, kinds, at_a_tower))
                )
            if self._embeddings is not None:
                stack.enter_context(self._embeddings.register_forward_hook(self._note_the_embeddings))
            for part in backbones:  # first in line: a speed-up takes away the pixels that an earlier pass has encoded
                stack.enter_context(part.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True))
            for part in (*backbones, *self._decoders):
                note = functools.partial(self._note_a_pass, part in backbones, needs_gradients)
                stack.enter_context(part.register_forward_hook(note, with_kwargs=True))
            yield

    def _note_a_tower(self, kinds: frozenset[str], then: Callable[[], object], *_: object) -> None:
        if not is_compiling():
            self._encoded |= kinds
            then()

    def _note_the_embeddings(self, _: Module, args: tuple[Any, ...], output: Any) -> None:
        if not is_compiling() and args and hasattr(output, "is_inference") and not output.is_inference():
            self._embedded = weakref.ref(output), output._version, args[0]

    def _ids_behind(self, embeddings: Any) -> Tensor | None:
        """Returns the ids, if these are their embeddings and nothing has been written into them."""
        latest, version, ids = self._embedded
        return ids if embeddings is not None and embeddings is latest() and embeddings._version == version else None

    def _kinds_in(self, inputs: Mapping[str, Any]) -> set[str]:
        """Features that were encoded earlier count too: a frozen tower's may come from a cache."""
        found: set[str] = set()
        for name, value in _dense_tensors(inputs):
            if _OF_SOUND.search(name):
                found |= SOUND
            elif "video" in name:
                found.add("video")
            elif re.search("pixel|image", name) and not are_tickets(value):
                found |= {"image"} if self._has_a_video_input else VISION
            elif self._ids_behind(value) is None:  # anything may be in these
                found |= set(KINDS)
        return found

    def _enter(self, _: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_compiling():
            self._given = self._kinds_in(kwargs)

    def _note_a_pass(
        self, is_the_backbone: bool, needs_gradients: bool, _: Module, args: Any, kwargs: dict[str, Any], __: object
    ) -> None:
        import torch

        is_counted = torch.is_grad_enabled() or not needs_gradients
        if is_compiling() or not (is_the_backbone or is_counted):
            return
        kinds = self._kinds_in({f"argument {place}": value for place, value in enumerate(args)} | kwargs)
        if is_the_backbone:
            kinds |= self._given
            kinds |= {kind for kind in self._encoded if kinds.isdisjoint(tower_for(kind))}
            self._encoded, self._shown = set(), self._shown | kinds
        if is_counted:
            ids = kwargs.get("input_ids", args[0] if args else None)
            ids = self._ids_behind(kwargs.get("inputs_embeds")) if ids is None else ids
            self._passes[is_the_backbone].append((ids, kinds))

    def shown_to_the_passes(self) -> set[str]:
        """A pass without images beside one with them is a contrast, and meant."""
        return {kind for _, kinds in self.passes for kind in kinds}

    def has_placeholders(self, kind: str, counts_one: bool) -> bool:
        """A text may mention one placeholder. A chat template writes a run of them, or an opening marker first."""
        markers = {token_id(config, kind) for config in self._configs}
        openers = {token_id(config, name) for config in self._configs for name in _OPENING_MARKERS}
        if kind != "image" and markers & {token_id(config, "image") for config in self._configs} - {None}:
            return False  # some families have one id for both
        for ids in [ids for ids, _ in self.passes if getattr(ids, "ndim", 0) == 2]:
            assert ids is not None
            is_marker, is_opener = (_is_among(ids, tokens) for tokens in (markers, openers))
            found = is_marker | is_opener if counts_one else is_marker[:, 1:] & (is_marker | is_opener)[:, :-1]
            if found.any():
                return True
        return False


def _is_among(ids: Tensor, tokens: set[int | None]) -> Tensor:
    return (ids[..., None] == ids.new_tensor([token for token in tokens if token is not None])).any(-1)
