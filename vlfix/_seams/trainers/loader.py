"""Turns a stored image into the one that a viewer shows, wherever the libraries would load another."""

import base64
import io
import os
from collections.abc import Mapping
from typing import Any

from vlfix._seams.trainers.rows import is_a_conversation
from vlfix._seams.trainers.samples import IMAGE_SOURCES, is_an_image, source_of

MENDED = "mended-images"
"""Under this name are counted the calls in which an image has changed, and was not merely opened."""
_ORIENTATION = 0x0112
_ADDRESSES = ("http://", "https://")
_DEEP_MODES = ("I", "F")


def _fetched(address: str) -> bytes:
    import urllib.request

    with urllib.request.urlopen(urllib.request.Request(address, headers={"User-Agent": "vlfix"}), timeout=60) as page:
        return bytes(page.read())


def file_of(source: str | bytes) -> Any:
    """Takes what transformers' `load_image` takes. That function cannot serve, since it drops the alpha channel."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if source.startswith((*_ADDRESSES, "data:")):
        return io.BytesIO(_fetched(source))
    return source if os.path.isfile(source) else io.BytesIO(base64.b64decode(source))


def _may_be_transparent(image: Any) -> bool:
    return image.mode in ("RGBA", "LA", "PA", "RGBa") or image.info.get("transparency") is not None


def _is_misread(image: Any) -> bool:
    """Asks only the header. torchvision keeps 16 bits a channel, and the processor then divides by 255."""
    has_16_bits = image.mode.startswith(_DEEP_MODES) or any(";16" in str(tile[3]) for tile in image.tile)
    return has_16_bits or ("exif" in image.info and image.getexif().get(_ORIENTATION, 1) != 1)


class Loader:
    """Each method returns its very argument wherever that needs no change."""

    def __init__(self, image_processor: Any, takes_paths: bool) -> None:
        self.complaints: list[str] = []
        self.has_mended = False
        """Some image would have looked otherwise to the model."""
        self._takes_paths = takes_paths
        self._expects_8_bits = abs((getattr(image_processor, "rescale_factor", None) or 1 / 255) * 255 - 1) < 0.01
        self._files: dict[str | bytes, Any] = {}  # the rows of a group share theirs

    def _opened(self, image: Any, where: str) -> Any:
        """Lays a transparent image on white."""
        # It never rotates one that the user opened, since that was theirs to decide.
        import numpy
        from PIL import Image

        if image.mode.startswith(_DEEP_MODES) and self._expects_8_bits:
            top = numpy.asarray(image).max()
            if top > 255 or (image.mode == "F" and 0 < top <= 1):
                self.complaints.append(
                    f"an image in {where} has mode {image.mode} and values up to {top:g}, which the processor would "
                    "clip to 8 bits. Its range is not known, so scale it to 0..255 yourself and convert it to mode L."
                )
        if not _may_be_transparent(image):
            return image
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        if layer.getchannel("A").getextrema()[0] == 255:
            return image
        self.has_mended = True
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer).convert("RGB")

    def _stored(self, source: str | bytes, where: str, must_open: bool) -> object:
        """Returns None for a file that the libraries load rightly themselves, or that they should report."""
        from http.client import HTTPException

        from PIL import Image, ImageOps

        try:
            with Image.open(file := file_of(source)) as image:
                # The libraries then decode the bytes that have been fetched, and ask the server no second time.
                is_fetched = isinstance(source, str) and source.startswith(_ADDRESSES)
                as_it_is = f"data:image/*;base64,{base64.b64encode(file.getvalue()).decode()}" if is_fetched else None
                self.has_mended |= (is_misread := _is_misread(image))
                must_open = must_open or is_misread
                if not must_open and not _may_be_transparent(image):
                    return as_it_is
                upright = ImageOps.exif_transpose(image)
        except (OSError, ValueError, SyntaxError, HTTPException, Image.DecompressionBombError):
            return None
        shown = self._opened(upright, where)
        if shown is upright and not must_open:
            return as_it_is
        return shown.convert("RGB") if self._expects_8_bits else shown

    def image(self, image: Any, where: str) -> Any:
        if hasattr(image, "getbands"):
            return self._opened(image, where)
        source = image
        if isinstance(image, Mapping) and image.keys() == {"bytes", "path"}:  # `datasets.Image(decode=False)`
            source = image["bytes"] or image["path"]
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        if not isinstance(source, str | bytes):
            return image
        if source not in self._files:
            self._files[source] = self._stored(source, where, not (isinstance(image, str) and self._takes_paths))
        return self._files[source] or image

    def cell(self, cell: object, where: str) -> Any:
        if isinstance(cell, list | tuple):
            return _unless_unchanged(cell, [self.image(image, where) for image in cell])
        return self.image(cell, where)

    def _part(self, part: Any, where: str) -> object:
        if not is_an_image(part):
            return part
        source = source_of(part)
        if (shown := self.image(source, where)) is source:
            return part
        return {key: value for key, value in part.items() if key not in IMAGE_SOURCES} | {
            "type": "image",
            "image": shown,
        }

    def parts(self, content: Any, where: str) -> Any:
        if not isinstance(content, list):
            return content
        return _unless_unchanged(content, [self._part(part, where) for part in content])

    def prompt(self, turns: Any) -> Any:
        if not is_a_conversation(turns):
            return turns
        contents = [self.parts(turn.get("content"), "a prompt") for turn in turns]
        pairs = zip(turns, contents, strict=True)
        return _unless_unchanged(
            turns, [t if content is t.get("content") else t | {"content": content} for t, content in pairs]
        )


def _unless_unchanged(before: Any, after: list[Any]) -> object:
    return before if all(old is new for old, new in zip(before, after, strict=True)) else after
