"""A video on its way from a row to the video processor."""

import copy
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

Sampler = Callable[..., Any]
"""Gets a video's `metadata`, and returns the numbers of the frames to take."""


def as_stored(video: Any) -> Any:
    """Returns a video's path or bytes, if that is all that it stands for. `datasets` keeps them on its decoders."""
    video = getattr(video, "_hf_encoded", video)
    if isinstance(video, Mapping) and video.keys() <= {"bytes", "path"}:
        video = video.get("bytes") or video.get("path")
    return os.fspath(video) if isinstance(video, os.PathLike) else video


class Clip(str):
    """A file's path, or a name for frames in memory, with the options that count for this video.

    As a string it passes through TRL's copies, the chat template and the processor. It keeps the frames that it has
    decoded, so all the rows and passes that share it decode it once.
    """

    source: Any
    options: Mapping[str, Any]
    written: Any
    """The video as the row has it."""
    _file: Any
    _decoded: tuple[list[int] | None, Any, Any] | None

    def __new__(cls, source: Any, options: Mapping[str, Any], written: Any = None) -> "Clip":
        file = None
        if isinstance(source, bytes):  # transformers decodes only files
            file = tempfile.NamedTemporaryFile(prefix="vlfix-", suffix=".mp4")  # noqa: SIM115
            file.write(source)
            file.flush()
        clip = super().__new__(cls, file.name if file else source if isinstance(source, str) else "frames")
        clip.source, clip.options, clip.written, clip._file, clip._decoded = source, options, written, file, None
        return clip

    def __reduce__(self) -> tuple[Any, ...]:
        return Clip, (self.source, self.options)

    def __copy__(self) -> "Clip":
        return self

    def __deepcopy__(self, _: object) -> "Clip":
        return self

    @property
    def is_a_file(self) -> bool:
        return isinstance(self.source, str | bytes)

    def decode(self, video_processor: Any, sampler: Sampler | None) -> tuple[Any, Any]:
        """Returns the file's chosen frames, and their metadata. Processors edit that, so it is a copy."""

        def chosen(metadata: Any) -> list[int] | None:
            return sampler and [int(number) for number in sampler(metadata=copy.deepcopy(metadata))]

        if self._decoded is None or self._decoded[0] != chosen(self._decoded[2]):
            frames, metadata = video_processor.fetch_videos(str(self), sample_indices_fn=sampler)
            self._decoded = chosen(metadata), frames, metadata
        return self._decoded[1], copy.deepcopy(self._decoded[2])

    @property
    def frames_a_second(self) -> float | None:
        """The rate of the frames that were taken, where that is known."""
        return vars(self).get("_rate")

    def note_the_rate(self, metadata: Any) -> None:
        if metadata.fps and metadata.frames_indices is not None:
            vars(self)["_rate"] = len(metadata.frames_indices) / metadata.total_num_frames * metadata.fps

    def free(self) -> None:
        self._decoded = None
