"""The probe of video-token-count."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import M_ROPE, present
from vlfix._lab.families.parts import CLOSE_VIDEO, IMAGE, OPEN_VIDEO, VIDEO
from vlfix._lab.models import build, logits
from vlfix._lab.samples import ImageGrid, sample


def _one_frame(family: str) -> float:
    """Measures a video of one frame against the same pixels as an image."""
    row = sample(family, [3, ImageGrid(), 3])
    if family == "glm4v":  # its frames keep the image token, between a pair of video markers
        row.ids[2], row.ids[-3] = OPEN_VIDEO, CLOSE_VIDEO
    image = row.inputs | {"position_ids": row.positions}
    renamed = {"pixel_values": "pixel_values_videos", "image_grid_thw": "video_grid_thw"}
    video = {renamed.get(name, name): value for name, value in image.items()}
    if family != "glm4v":
        video["input_ids"] = image["input_ids"].masked_fill(image["input_ids"] == IMAGE, VIDEO)
    if "mm_token_type_ids" in video:
        video["mm_token_type_ids"] = 2 * video["mm_token_type_ids"]
    return gap(logits(build(family), video), logits(build(family), image))


def cases() -> Iterator[Case]:
    for family in present(*M_ROPE):
        yield case(_one_frame, family)
