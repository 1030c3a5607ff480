"""Replaces each video in a batch's rows with a `Clip`, and says what is wrong with those that cannot be read."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from vlfix._seams.trainers import row_forms
from vlfix._seams.trainers.clips import Clip, as_stored
from vlfix._seams.trainers.loader import Loader
from vlfix._seams.trainers.row_names import name_of
from vlfix._seams.trainers.rows import Row
from vlfix._seams.trainers.samples import SOURCES, Sample, kind_of, source_of
from vlfix.patches.video import _frames, _options

_ADDRESSES = ("http://", "https://")
_INSTALL = "Install one: `pip install torchcodec`, which needs FFmpeg's libraries"


def _source_of(video: Any) -> Any:
    """Returns a path, an address, bytes, an array or a list of frames."""
    source = as_stored(video)
    if isinstance(source, str) and not source.startswith(_ADDRESSES):
        source = source.removeprefix("file://")
        if "://" in source or source.startswith("data:"):
            return _bytes_at(source)
        if not os.path.isfile(source):
            raise FileNotFoundError(
                f"there is no file {source}. Mend the path, or rename a column that is not for the model"
            )
    if hasattr(source, "get_frames_at"):
        raise TypeError("an open decoder cannot be copied. Give the file's path or its bytes")
    return source


def _bytes_at(address: str) -> bytes:
    """A stream's rows name their files inside an archive or a repository."""
    from datasets.utils.file_utils import xopen

    with xopen(address, "rb") as file:
        return bytes(file.read())


class RowClips:
    def __init__(self, video_processor: Any, config: Mapping[str, Any] | None, datasets: Sequence[Any]) -> None:
        self.complaints: list[str] = []
        self._part, self._datasets = video_processor, datasets
        self._shared = [_options.set_on(video_processor), _options.given_in(config)]
        self._decodes = hasattr(video_processor, "_decode_and_sample_videos")  # from transformers 4.56
        self._loader = Loader(video_processor, takes_paths=False)
        self._clips: dict[object, Any] = {}  # the rows of a group share theirs

    def _loaded_frames(self, frames: Sequence[Any]) -> Any:
        shown = self._loader.cell(
            [each.removeprefix("file://") if isinstance(each, str) else each for each in frames], "a video"
        )
        if lost := [each for each in shown if isinstance(each, str | bytes | Mapping)]:
            raise FileNotFoundError(f"its frame {str(lost[0])[:200]} cannot be read")
        return frames if all(old is new for old, new in zip(frames, shown, strict=True)) else shown

    def _clip(self, video: Any, places: list[_options.Options]) -> Any:
        source = _source_of(video)
        if isinstance(source, list | tuple):
            source = self._loaded_frames(source)
        is_a_file = isinstance(source, str | bytes)
        if not is_a_file and (rate := places[-1].pop("fps", None) or places[-1].get("sample_fps")):
            places[-1] |= {"sample_fps": rate}  # Qwen's way to say how fast the frames were taken
            places[-1] |= {} if "num_frames" in places[-1] else {"do_sample_frames": False}
        options = _options.merged([*self._shared, *places])
        if not self._decodes and (asked := _options.merged(places)):
            raise _options.Unhonoured(f"`{min(asked)}` of a row or a part needs transformers 4.56")
        if not is_a_file and not (options and self._decodes):
            return source
        if (key := (source if is_a_file else id(video), repr(options))) not in self._clips:
            clip = Clip(source, options, video)
            if self._decodes:  # now, so that all ranks hear of a bad file before any of them samples
                _frames.size_for(self._part, clip, len(_frames.frames_of(self._part, clip, {})[0]))
            self._clips[key] = clip
        return self._clips[key]

    def conversation(self, turns: row_forms.Turns, row: Row, column: str) -> row_forms.Turns:
        """Returns its very argument if no video in it needs a change. `column` holds the row's prompt."""

        def with_a_clip(part: dict[str, Any]) -> dict[str, Any]:
            if kind_of(part) != "video" or (video := source_of(part)) is None or isinstance(video, Clip):
                return part
            try:
                clip = self._clip(video, list(map(_options.given_in, (row.get("chat_template_kwargs"), part))))
            except Exception as error:  # each decoder has errors of its own
                cause = (
                    f"there is no decoder. {_INSTALL}"
                    if isinstance(error, ImportError)
                    else " ".join(str(error).split())
                )
                named = name_of(row, column, self._datasets)
                self.complaints.append(f"the video of {named} cannot be shown to the model: {cause[:400].rstrip('.')}.")
                return part
            others = {key: value for key, value in part.items() if key not in SOURCES}
            return part if clip is video else others | {"type": "video", "video": clip}

        parts = Sample(turns).media("video")
        changed = {id(part): new for part in parts if (new := with_a_clip(part)) is not part}
        return row_forms.each_part(turns, lambda part: changed.get(id(part), part)) if changed else turns
