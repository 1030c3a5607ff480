"""Notes what reaches transformers' processors while a row is collated, whoever wrote the collator."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image

from vlfix._engine.call import Call
from vlfix._engine.classes import descendants
from vlfix._engine.records import Wrap
from vlfix._engine.seam import bind
from vlfix._preview.findings import Medium, Size
from vlfix._seams.trainers.loader import file_of
from vlfix._seams.upstream import Processor

_THUMBNAIL, _MOST_FRAMES = (224, 224), 16
_OUTERMOST, _INNERMOST = -1, 1000


@dataclass
class Record:
    calls: int = 0
    media: list[Medium] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    ids: list[list[int]] = field(default_factory=list)
    """Each sequence that a processor has made beside media, before any cut."""
    unpaired: str | None = None
    has_come_from_a_processor: bool = False


def _leaves(nested: Any) -> list[Any]:
    if isinstance(nested, list | tuple) or getattr(nested, "ndim", 0) > 3:
        return [leaf for each in nested for leaf in _leaves(each)]
    return [] if nested is None else [nested]


def _opened(image: Any) -> Any:
    from transformers.image_transforms import to_pil_image

    return Image.open(file_of(image)) if isinstance(image, str) else to_pil_image(image)


def _size_of(image: Any) -> Size:
    if not hasattr(image, "shape"):
        return _opened(image).size
    height, width = image.shape[-2:] if len(image.shape) == 2 or image.shape[0] <= 4 else image.shape[:2]
    return int(width), int(height)


def _thumbnail(image: Any) -> bytes:
    small = _opened(image).convert("RGB")
    small.thumbnail(_THUMBNAIL)
    small.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def _processed(output: Mapping[str, Any], processor: Any, place: int = 0) -> tuple[Size | None, int]:
    """Returns the size and the number of the tiles in the output for one image, or the size of a video's frames."""
    patch: Any = getattr(processor, "patch_size", None)
    for name, value in output.items() if isinstance(patch, int) else ():
        if name.endswith("_grid_thw"):
            return (int(value[place][2]) * patch, int(value[place][1]) * patch), 1
        if name.endswith("_position_ids") and value.shape[-1] == 2:
            return (int(value[..., 0].max() + 1) * patch, int(value[..., 1].max() + 1) * patch), 1
    pixels = next((value for name, value in output.items() if name.startswith("pixel_values")), None)
    if not torch.is_tensor(pixels) or pixels.ndim < 4 or pixels.shape[-3] != 3:
        return None, 1
    return (pixels.shape[-1], pixels.shape[-2]), pixels.shape[:-3].numel()


class Recorder:
    def __init__(self, in_detail: bool) -> None:
        self.record, self._in_detail = Record(), in_detail
        self.processor: Processor = None
        self._inside: set[str] = set()
        for module, name, method, function, place in (
            ("processing_utils", "ProcessorMixin", "__call__", self._encode, _INNERMOST),
            ("image_processing_utils", "BaseImageProcessor", "__call__", self._prepare_images, _OUTERMOST),
            ("video_processing_utils", "BaseVideoProcessor", "_preprocess", self._prepare_videos, _OUTERMOST),
        ):
            base = getattr(sys.modules.get(f"transformers.{module}"), name, None)
            for cls in [cls for cls in dict.fromkeys(descendants(base) if base else ()) if method in vars(cls)]:
                bind(cls, method, Wrap("", around=self._once(function), place=place))

    def _once(self, function: Callable[[Call], object]) -> Callable[[Call], object]:
        """A call of `super()` is part of the call that makes it."""

        def around(call: Call) -> object:
            if function.__name__ in self._inside or "paused" in self._inside:
                return call.run()
            with self._within(function.__name__):
                return function(call)

        return around

    @contextlib.contextmanager
    def _within(self, name: str) -> Iterator[None]:
        self._inside.add(name)
        try:
            yield
        finally:
            self._inside.discard(name)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self._within("paused")

    def _encode(self, call: Call) -> object:
        record, self.processor = self.record, call.instance
        record.calls += 1
        texts = [text for text in _leaves(call.get("text")) if isinstance(text, str)]
        has_media = any(call.get(name) is not None for name in ("images", "videos"))
        if has_media:  # a trainer may encode a row twice, and DPO encodes its media once for each answer
            record.media, record.images, record.has_come_from_a_processor = [], [], True
        output = whole = self._run_noting_the_pairs(call, texts)
        if not has_media:
            return output
        if call.kwargs.get("truncation") and call.get("max_length") in map(len, output.get("input_ids", ())):
            call.kwargs |= {"truncation": False, "max_length": None}
            with self.paused():
                whole = call.run()
        record.ids += [list(ids) if isinstance(ids, list) else ids.tolist() for ids in whole.get("input_ids", ())]
        for kind in ("image", "video") if len(texts) > 1 else ():
            of_this_kind = [medium for medium in record.media if medium.kind == kind]
            repeats = set(map(id, of_this_kind[max(len(of_this_kind) // len(texts), 1) :]))
            record.media = [medium for medium in record.media if id(medium) not in repeats]
        return output

    def _run_noting_the_pairs(self, call: Call, texts: list[str]) -> Any:
        marker, images = str(getattr(call.instance, "image_token", "")), len(_leaves(call.get("images")))
        markers = sum(text.count(marker) for text in texts)
        if not marker or not texts or markers == images or call.get("videos") is not None:
            return call.copy().run()
        counts = f"{markers // len(texts)} of {marker}, for {images // len(texts)} image(s)"
        words = f"its placeholders and its media do not pair up: its text has {counts}"
        self.record.unpaired = words if markers and images else self.record.unpaired
        try:
            return call.copy().run()
        except ValueError as error:  # some processors add the placeholders themselves, so only their refusal tells
            self.record.unpaired = words if marker in str(error) else self.record.unpaired
            raise

    def _is_a_repeat(self) -> bool:
        self.record.calls += 1
        return self.record.has_come_from_a_processor and self._encode.__name__ not in self._inside

    def _prepare_images(self, call: Call) -> object:
        given = call.copy()
        output = call.run()
        if hasattr(call.instance, "sample_frames") or self._is_a_repeat():  # a video processor is one of these too
            return output
        for image in _leaves(given.get("images")):
            self.record.media.append(medium := Medium("image", _size_of(image)))
            self.record.images.append(image)
            if self._in_detail:
                medium.thumbnails, alone = [_thumbnail(image)], given.copy()
                alone.set("images", [image])
                alone.kwargs["return_tensors"] = "pt"
                with contextlib.suppress(Exception):  # the size then stays unknown
                    medium.processed_size, medium.tiles = _processed(alone.run(), call.instance)
        return output

    def _prepare_videos(self, call: Call) -> object:
        videos, output = list(call.get("videos")), call.run()
        for place, frames in enumerate(() if self._is_a_repeat() else videos):
            self.record.media.append(medium := Medium("video", _size_of(frames[0]), len(frames)))
            if self._in_detail:
                medium.thumbnails = [_thumbnail(frame) for frame in frames[:: -(-len(frames) // _MOST_FRAMES)]]
                with contextlib.suppress(Exception):
                    medium.processed_size = _processed(output, call.instance, place)[0]
        return output
