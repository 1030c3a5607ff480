"""The probe of video-files."""

import tempfile
from collections.abc import Iterator

import datasets

from vlfix._lab.case import Case, case
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.offline import as_they_are
from vlfix._lab.videos import (
    asking,
    encoded_alone,
    has_a_decoder,
    noise_frames,
    training_error,
    write_video,
)


def _frames_counted_on_a_part(family: str) -> float:
    videos = [noise_frames(seed, 8) for seed in (0, 10)]
    rows = [{"prompt": asking({"type": "video", "video": video, "nframes": 4})} for video in videos]
    rights = [encoded_alone(tiny(family)[1], video, num_frames=4) for video in videos]
    return training_error("GRPO", family, as_they_are(rows), rights, remove_unused_columns=False)


def _undecoded_files(family: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        paths = [write_video(f"{folder}/{seed}.mp4", noise_frames(seed, 4), 2) for seed in (0, 10)]
        rows = datasets.Dataset.from_list([{"prompt": asking(), "video": path} for path in paths])
        rights = [encoded_alone(tiny(family)[1], path) for path in paths]
        return training_error("GRPO", family, rows.cast_column("video", datasets.Video(decode=False)), rights)


def cases() -> Iterator[Case]:
    if RELEASE >= (4, 56) and has_trl(">=0.22"):
        yield case(_frames_counted_on_a_part, "qwen2_5_vl")
        if has_a_decoder():
            yield case(_undecoded_files, "qwen2_5_vl")
