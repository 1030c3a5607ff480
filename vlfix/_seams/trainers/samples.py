"""One row's prompt, with its images and videos, in the form that its processor takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vlfix._seams.trainers.rows import in_parts, is_a_conversation
from vlfix._seams.upstream import Tensor

KINDS = ("image", "video", "audio")
IMAGE_SOURCES = ("image", "url", "path", "base64", "image_url")
SOURCES = (*IMAGE_SOURCES, "video", "video_url", "audio", "audio_url", "input_audio")


@dataclass(frozen=True, eq=False)
class Sample:
    prompt: Any = ""
    """A conversation that holds its media, or a text whose images are `images`."""
    images: Sequence[Any] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """What else the trainer told the processor."""
    edit: Callable[[Tensor], Tensor] | None = None
    """For `verify`, which needs to see the loss move when the pixels do."""
    has_a_tools_image: bool = False

    def media(self, kind: str) -> list[Any]:
        if isinstance(self.prompt, str):
            return list(self.images) if kind == "image" else []
        return [part for part in parts_of(self.prompt) if kind_of(part) == kind]

    @property
    def kinds(self) -> frozenset[str]:
        return frozenset(filter(self.media, KINDS))

    @property
    def has_other_media(self) -> bool:
        """It has a video or a sound."""
        return bool(self.kinds - {"image"})

    def with_images(self, images: Sequence[object]) -> "Sample":
        """Puts these in the places of its own. It stays as it is if their number differs."""
        if not images or len(images) != len(self.media("image")):
            return self
        if isinstance(self.prompt, str):
            return replace(self, images=list(images))
        if all(source_of(part) is image for part, image in zip(self.media("image"), images, strict=True)):
            return self
        return replace(self, prompt=_filled(self.prompt, images, is_an_image))

    def snapshot(self) -> "Sample":
        """Returns a copy that stays as it is when a reward draws on an image, closes it, or adds to the prompt."""
        return replace(self, prompt=_copied(self.prompt), images=_copied(self.images))


def _copied(value: Any) -> Any:
    """Copies containers, images and arrays."""
    # `copy.deepcopy` would fail on an open video, which no one edits in place.
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if hasattr(value, "getpixel") or hasattr(value, "__array_interface__"):  # a PIL image, or a numpy array
        return value.copy()
    return value.clone() if hasattr(value, "requires_grad") else value


def parts_of(turns: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    lists = [turn["content"] for turn in turns if isinstance(turn.get("content"), list)]
    return [part for parts in lists for part in parts if isinstance(part, dict)]


def kind_of(part: object) -> str | None:
    """Returns the kind of medium that a part is for. OpenAI's are typed as `image_url` or `input_image`."""
    kind = str(part.get("type")).removesuffix("_url").removeprefix("input_") if isinstance(part, dict) else None
    return kind if kind in KINDS else None


def is_an_image(part: object) -> bool:
    return kind_of(part) == "image"


def source_of(part: Mapping[str, object]) -> Any:
    """Returns the medium, or its path or address. It is None in an empty slot."""
    source = next((part[key] for key in SOURCES if part.get(key) is not None), None)
    return source["url"] if isinstance(source, Mapping) and "url" in source else source


def _is_empty_slot(part: Any) -> bool:
    return is_an_image(part) and source_of(part) is None


def with_empty_slots(turns: Sequence[dict[str, Any]]) -> list[Any]:
    """Returns a copy of a conversation that only marks where its images go."""

    def emptied(parts: list[object]) -> list[Any]:
        return [{"type": "image"} if is_an_image(part) else part for part in parts]

    return [turn | {"content": emptied(turn["content"])} if turn.get("content") else turn for turn in in_parts(turns)]


def _filled(turns: Sequence[dict[str, Any]], images: Sequence[object], is_a_place: Callable[[Any], bool]) -> list[Any]:
    left = list(images)

    def filled(part: object) -> object:
        return {"type": "image", "image": left.pop(0)} if left and is_a_place(part) else part

    return [turn | {"content": list(map(filled, turn["content"]))} if turn.get("content") else turn for turn in turns]


def sample_of(prompt: Any, images: Sequence[Any], **options: object) -> Sample:
    """Builds a row's sample. A column's `images` fill the prompt's empty slots, or else open its first user turn."""
    if not is_a_conversation(prompt):
        return Sample(prompt if isinstance(prompt, str) else "", images)
    is_marked = any(map(is_an_image, parts_of(prompt)))
    turns = _filled(in_parts(prompt, 0 if is_marked else len(images)), images, _is_empty_slot)
    return Sample(turns, options={"add_generation_prompt": True} | options)


def showing(media: Sequence[Mapping[str, object]], words: str = ".") -> Sample:
    return sample_of([{"role": "user", "content": [*media, {"type": "text", "text": words}]}], [])


def blank(kind: str, width: int = 64, height: int = 64) -> dict[str, Any]:
    """Returns a blank part of a turn. It is white, since the Idefics line takes an all-zero image for padding."""
    import numpy
    from PIL import Image

    image = Image.new("RGB", (width, height), "white")
    content = {"image": image, "video": numpy.stack([image] * 4), "audio": numpy.zeros(4000, "float32")}
    return {"type": kind, kind: content[kind]}
