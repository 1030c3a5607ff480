"""The loader that training uses, for those who serve the model."""

from typing import Any

from vlfix._seams.trainers.loader import Loader


def load_image(source: Any) -> Any:
    """Returns the RGB image that training makes of a path, an address, base64, bytes, a stored cell or a PIL image.

    A transparent one is laid on white, and a file is turned upright. Serve the model with the same images.
    """
    from PIL import Image

    loader = Loader(None, takes_paths=False)
    image = loader.image(source, "`source`")
    if loader.complaints:
        raise ValueError(f"vlfix: {loader.complaints[0]}")
    if not isinstance(image, Image.Image):
        raise ValueError(f"vlfix: {source!r:.200} is neither an image, nor a file, an address or the bytes of one.")
    return image.convert("RGB")
