"""TRL and transformers take a video file only as a path, with the same options for all the videos of a call.

An open decoder from `datasets` ends TRL's copy of the prompts in a segmentation fault. Options on a row or a part are
ignored, and each pass decodes each row's file again. Each video now goes to the processor as a `Clip`.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault, Wrap
from vlfix._seams import places
from vlfix._seams.models import takes
from vlfix._seams.trainers import row_forms
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.clips import Clip
from vlfix._seams.trainers.columns import media_in_cell
from vlfix._seams.trainers.offline import Collation, conversations_in, edit_examples, opening_column
from vlfix._seams.trainers.ranks import stop_together
from vlfix._seams.trainers.row_edits import edit_rows
from vlfix._seams.trainers.rows import Row, is_a_conversation
from vlfix._seams.trainers.samples import Sample
from vlfix._seams.upstream import Trainer
from vlfix.patches.video import _frames, _options
from vlfix.patches.video._freeing import free_after_the_last_loss
from vlfix.patches.video._row_clips import RowClips
from vlfix.patches.video._stored_errors import name_the_row

ID = "video-files"


def load_the_rows_videos(trainer: Trainer, rows: Sequence[Row]) -> list[Row]:
    part = getattr(trainer.processing_class, "video_processor", None)
    if part is None or getattr(trainer, "rollout_func", None):
        return []
    datasets = [trainer.train_dataset if trainer.model.training else trainer.eval_dataset]
    clips, changes = RowClips(part, getattr(trainer, "chat_template_kwargs", None), datasets), list[Row]()
    for row in rows:
        turns = clips.conversation(row["prompt"], row, "prompt") if is_a_conversation(row.get("prompt")) else None
        changes.append({} if turns is None or turns is row["prompt"] else {"prompt": turns})
    stop_together(trainer, ID, clips.complaints)
    return changes


def load_an_examples_videos(collation: Collation, row: Row) -> Row:
    written, column = conversations_in(row), opening_column(row)
    if (part := getattr(collation.processor, "video_processor", None)) is None or column not in written:
        return {}
    turns, changes = dict(written), dict[str, Any]()
    if videos := next(filter(None, (row_forms.videos_in(row, name) for name in collation.video_columns)), None):
        for name in ("chosen", "rejected") if column == "chosen" else [column]:  # both start with DPO's prompt
            turns[name] = row_forms.with_videos(turns[name], videos)
        changes = dict.fromkeys(row.keys() & collation.video_columns)
    if not Sample(turns[column]).media("video"):
        return {}
    clips = RowClips(part, None, collation.datasets)
    turns = {name: clips.conversation(each, {**row, **turns}, column) for name, each in turns.items()}
    if clips.complaints:
        raise ValueError(f"vlfix: {clips.complaints[0]}")
    if isinstance(options := row.get("chat_template_kwargs"), Mapping):  # TRL wants these equal within a batch
        changes["chat_template_kwargs"] = _options.without_sampling(options)
    return changes | {name: each for name, each in turns.items() if each is not written[name]}


def _each_video(given: Any) -> Iterator[Any]:
    from transformers.video_utils import is_valid_video

    if isinstance(given, list | tuple) and not is_valid_video(given):
        yield from (video for each in given for video in _each_video(each))
    else:
        yield given


def _has_a_clip(given: Any) -> bool:
    return isinstance(given, Clip) or (isinstance(given, list | tuple) and any(map(_has_a_clip, given)))


def _processed(call: Call, decoded: Sequence[tuple[Any, Any]], size: dict[str, int] | None) -> Any:
    one = call.copy()
    one.kwargs |= {"do_sample_frames": False, "video_metadata": [metadata for _, metadata in decoded]}
    one.set("videos", [frames for frames, _ in decoded])
    if size:
        one.args[0] = copy.copy(call.instance)
        bounds = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
        vars(one.instance).update({name: bounds[name] for name in bounds if getattr(one.instance, name, None)})
        one.kwargs = {name: value for name, value in one.kwargs.items() if name not in bounds} | {"size": size}
    return one.run()


def _joined(outputs: Sequence[Any]) -> Any:
    """Joins the outputs for clips of different sizes."""
    import torch

    if not any("grid" in name for name in outputs[0]):
        raise ValueError("vlfix: this model takes one `size` for all the videos of a batch. Set it on the processor.")
    for name, first in list(outputs[0].items()):
        values = [output[name] for output in outputs]
        outputs[0][name] = torch.cat(values) if torch.is_tensor(first) else [each for value in values for each in value]
    return outputs[0]


def process_each_clip(call: Call) -> object:
    if not _has_a_clip(call.get("videos")):
        return call.run()
    part, given = call.instance, {name: value for name, value in call.kwargs.items() if name != "videos"}
    clips = [each if isinstance(each, Clip) else Clip(each, {}) for each in _each_video(call.get("videos"))]
    decoded = [_frames.frames_of(part, clip, given) for clip in clips]
    sizes = [_frames.size_for(part, clip, len(frames)) for clip, (frames, _) in zip(clips, decoded, strict=True)]
    if all(size == sizes[0] for size in sizes):
        return _processed(call, decoded, sizes[0])
    return _joined([_processed(call, [each], size) for each, size in zip(decoded, sizes, strict=True)])


def pace_by_the_frames_taken(call: Call, output: Any) -> object:
    """Early processors of Qwen2.5-VL take every video to have two frames a second, or the call's `fps`."""
    if _has_a_clip(call.get("videos")) and "second_per_grid_ts" in output:
        paces, steps = output["second_per_grid_ts"], call.instance.video_processor.temporal_patch_size
        for place, video in enumerate(_each_video(call.get("videos"))):
            if rate := getattr(video, "frames_a_second", None):
                acted(__name__, abs(float(paces[place]) * rate / steps - 1) > 1e-6)
                paces[place] = steps / rate
    return output


def _has_a_video(_: Trainer, micro_batches: Sequence[Any]) -> bool:
    """An online trainer's step gets rows, and the others' get tensors."""
    rows = [row for inputs, _ in micro_batches if isinstance(inputs, list) for row in inputs]
    names = [name for inputs, _ in micro_batches if isinstance(inputs, Mapping) for name in inputs]
    cells = [(name, row.get(name)) for row in rows for name in ("prompt", "video", "videos")]
    media = [found for cell in cells for found in media_in_cell(*cell)]
    return any("video" in name for name in names) or any(kind == "video" for kind, _ in media)


FAULT = Fault(
    id=ID,
    kind="wrong",
    trigger="Training on video files, from a column or inside the messages.",
    setting="video",
    effect="A video's own fps and size are ignored, and a file that is no plain path crashes the run.",
    remedy="Each file is decoded once for a rollout, by its most specific options. A bad one stops the run.",
    affects={"trl": ">=0.20"},
    harms=lambda subject: hasattr(subject.processor, "video_processor"),
    stock_runs=(),
    evidence=_has_a_video,
    requires=["stored-rows", "dropped-video", "offline-media"],
    errors=[
        "Incorrect format used for video. Should be an url linking to an video or a local path",
        "Sampling frames from a list of images is not supported",
        ErrorPattern("`num_frames` and `fps` are mutually exclusive arguments"),
    ],
    fixes=[
        *edit_rows(load_the_rows_videos, places.AtRollout.VIDEO_FILES),
        *edit_examples(load_an_examples_videos, places.Collator.VIDEO_FILES),
        EachClass(
            "preprocess",
            target="transformers.video_processing_utils:BaseVideoProcessor",
            where=lambda cls: takes(cls, "preprocess", "videos") and hasattr(cls, "_decode_and_sample_videos"),
            around=process_each_clip,
            needs=("videos",),
            only_on={"transformers": ">=4.56"},
        ),
        EachClass(
            "__call__",
            target="transformers.processing_utils:ProcessorMixin",
            after=pace_by_the_frames_taken,
            place=places.AtProcessor.VIDEO_PACE,
        ),
        Wrap(
            "datasets.features.video:Video.decode_example",
            around=name_the_row,
            needs=("value",),
            place=places.Cell.VIDEO,
        ),
        AtTrainer("loss", after=free_after_the_last_loss, place=places.Loss.FREE_FRAMES),
    ],
)
