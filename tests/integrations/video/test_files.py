"""Real video files. The reference is the processor, given one file and the same options."""

import copy
import gc
import json
import os
import pickle
from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from stacks import has, needs
from transformers import video_processing_utils

import vlfix
from vlfix._lab.shrinking import architectures, tiny
from vlfix._lab.steps.offline import as_they_are
from vlfix._lab.steps.plan import noise_image
from vlfix._lab.videos import (
    answers_for,
    asking,
    calls_with_pixels,
    encoded_alone,
    error_in,
    noise_frames,
    trainer_on,
    training_error,
    write_video,
)
from vlfix._seams.trainers.clips import Clip

pytestmark = pytest.mark.usefixtures("patched")
QWEN = "qwen2_5_vl"
TRAINERS = ["GRPO", "SFT", "RLOO", "DPO", pytest.param("KTO", marks=needs(trl=">=1.8"))]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Three seconds at 4 frames a second, and two at 8."""
    folder = tmp_path_factory.mktemp("clips")
    return [
        write_video(folder / "0.mp4", noise_frames(0, 12), 4),
        write_video(folder / "1.mp4", noise_frames(20, 16), 8),
    ]


def rights(files, family=QWEN, **options):
    return [encoded_alone(tiny(family)[1], path, **options) for path in files]


def rows_of(trainer, cells, column="video"):
    return [{"prompt": asking(), column: cell} | answers_for(trainer) for cell in cells]


def stored(form, trainer, files, folder):
    rows = datasets.Dataset.from_list(rows_of(trainer, files))
    embedded = rows_of(trainer, [{"bytes": Path(path).read_bytes(), "path": "elsewhere.mp4"} for path in files])
    embedded = datasets.Dataset.from_list(embedded).cast_column("video", datasets.Video())
    if form == "videofolder":
        for path in files:
            os.link(path, folder / Path(path).name)
        lines = [{"file_name": Path(path).name, "prompt": asking()} | answers_for(trainer) for path in files]
        (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return datasets.load_dataset("videofolder", data_dir=str(folder), split="train", cache_dir=str(folder / ".c"))
    if form == "parquet":
        embedded.to_parquet(folder / "rows.parquet")
        return datasets.Dataset.from_parquet(str(folder / "rows.parquet"), cache_dir=str(folder))
    if form == "json lines":
        inline = [{"prompt": asking({"type": "video", "path": path})} | answers_for(trainer) for path in files]
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, inline)))
        return datasets.Dataset.from_json(str(folder / "rows.jsonl"), cache_dir=str(folder))
    return {
        "decoders": rows.cast_column("video", datasets.Video()),
        "undecoded": embedded.cast_column("video", datasets.Video(decode=False)),
        "bytes": datasets.Dataset.from_list(rows_of(trainer, [Path(path).read_bytes() for path in files])),
        "lists": datasets.Dataset.from_list(rows_of(trainer, [[f"file://{path}"] for path in files], "videos")),
        "stream": embedded.to_iterable_dataset(),
    }[form]


@pytest.mark.parametrize("trainer", ["GRPO", "SFT"])
@pytest.mark.parametrize("form", ["videofolder", "parquet", "json lines", "undecoded", "bytes", "lists", "stream"])
def test_each_form_of_dataset(files, tmp_path, trainer, form):
    if form == "stream" and trainer == "GRPO" and has(trl="<1.9"):
        pytest.skip("this GRPOTrainer takes no stream")
    assert training_error(trainer, QWEN, stored(form, trainer, files, tmp_path), rights(files)) == 0


@pytest.mark.parametrize("trainer", TRAINERS)
def test_each_trainer_with_decoders_and_a_rows_count(files, tmp_path, trainer):
    rows = stored("decoders", trainer, files, tmp_path)
    rows = rows.add_column("chat_template_kwargs", [{"num_frames": 4}, {"num_frames": 6}])
    right = [*rights(files[:1], num_frames=4), *rights(files[1:], num_frames=6)]
    assert training_error(trainer, QWEN, rows, right) == 0


@pytest.mark.parametrize("trainer", ["GRPO", "SFT"])
@pytest.mark.parametrize("family", ["qwen3_vl", "internvl", "llava_onevision", "gemma4"])
def test_other_families(files, trainer, family):
    if family not in architectures():
        pytest.skip("this release lacks the family")
    rows = [
        {"prompt": asking({"type": "video", "video": path, "num_frames": 4})} | answers_for(trainer) for path in files
    ]
    assert training_error(trainer, family, datasets.Dataset.from_list(rows), rights(files, family, num_frames=4)) == 0


@pytest.mark.parametrize("trainer", ["GRPO", "SFT"])
def test_frames_that_are_files(tmp_path, trainer):
    videos, paths = [noise_frames(seed, 4) for seed in (0, 10)], [[], []]
    for row, number in [(row, number) for row in range(2) for number in range(4)]:
        Image.fromarray(videos[row][number]).save(path := str(tmp_path / f"{row}-{number}.png"))
        paths[row].append(path)
    assert training_error(trainer, QWEN, datasets.Dataset.from_list(rows_of(trainer, paths)), rights(videos)) == 0


RATE = st.none() | st.sampled_from([{"fps": 2}, {"fps": 3.0}, {"num_frames": 4}, {"num_frames": 8}])


@settings(max_examples=12)
@given(
    family=st.sampled_from([QWEN, "qwen3_vl"]), trainer=st.sampled_from(["GRPO", "SFT"]), rates=st.tuples(*[RATE] * 4)
)
def test_the_most_specific_rate_wins(files, family, trainer, rates):
    vlfix.apply(strict=True)
    on_the_processor, in_the_config, in_the_row, on_the_part = rates
    in_the_config = in_the_config if trainer == "GRPO" and has(trl=">=0.25") else None
    processor = copy.deepcopy(tiny(family)[1])
    vars(processor.video_processor).update(on_the_processor or {})
    rows = [
        {
            "prompt": asking({"type": "video", "video": path} | (on_the_part or {})),
            "chat_template_kwargs": in_the_row or {},
        }
        | answers_for(trainer)
        for path in files
    ]
    winner = on_the_part or in_the_row or in_the_config or on_the_processor or {}
    more = {"chat_template_kwargs": in_the_config} if in_the_config else {}
    more |= {"processor": processor, "remove_unused_columns": False}
    assert training_error(trainer, family, as_they_are(rows), rights(files, family, **winner), **more) == 0


@pytest.mark.parametrize("trainer", ["GRPO", "SFT"])
@pytest.mark.parametrize("family", [QWEN, "qwen3_vl"])
def test_a_pixel_budget_on_one_part(files, trainer, family):
    side = 2 * tiny(family)[1].video_processor.patch_size
    asked = [{"nframes": 4, "max_pixels": side**2}, {"nframes": 4}]
    rows = [
        {"prompt": asking({"type": "video", "video": path} | own)} | answers_for(trainer)
        for path, own in zip(files, asked, strict=True)
    ]
    small = copy.deepcopy(tiny(family)[1])
    area = side**2 * (1 if family == QWEN else 4)
    vars(small.video_processor).update(
        size={"shortest_edge": min(area, small.video_processor.size["shortest_edge"]), "longest_edge": area}
    )
    right = [encoded_alone(small, files[0], num_frames=4), *rights(files[1:], family, num_frames=4)]
    assert right[0]["video_grid_thw"].tolist() == [[2, 2, 2]] != right[1]["video_grid_thw"].tolist()
    assert training_error(trainer, family, datasets.Dataset.from_list(rows), right) == 0


@pytest.mark.parametrize("trainer", ["GRPO", "SFT"])
def test_the_positions_in_time_follow_the_frames(files, tmp_path, trainer):
    rows = [{"prompt": asking({"type": "video", "video": files[0], "nframes": 4})} | answers_for(trainer)] * 2
    calls = calls_with_pixels(trainer_on(trainer, QWEN, datasets.Dataset.from_list(rows), tmp_path))
    paces = [pace for call in calls for pace in call["second_per_grid_ts"]]
    assert {round(float(pace), 5) for pace in paces} == {1.5}  # three seconds in two steps


def test_a_reward_that_takes_the_column_gets_it_as_written_and_so_does_the_model(files, tmp_path):
    seen = []

    def reward(prompts, video, **_):
        seen.extend([*video, *(prompt[0]["content"][0]["video"] for prompt in prompts)])
        return [0.0] * len(prompts)

    assert (
        training_error("GRPO", QWEN, stored("decoders", "GRPO", files, tmp_path), rights(files), reward_funcs=reward)
        == 0
    )
    assert {type(each).__name__ for each in seen} == {"VideoDecoder"}


@pytest.mark.parametrize("trainer", ["GRPO", "SFT"])
def test_a_column_beside_an_image(files, tmp_path, trainer):
    rows = [row | {"images": [noise_image(0, (64, 64))]} for row in rows_of(trainer, files)]
    calls = calls_with_pixels(trainer_on(trainer, QWEN, datasets.Dataset.from_list(rows), tmp_path))
    assert calls and all(
        len(call["image_grid_thw"]) == len(call["video_grid_thw"]) == len(call["input_ids"]) for call in calls
    )


@pytest.mark.parametrize("trainer", ["GRPO", "SFT", "DPO"])
@pytest.mark.parametrize(
    ("cell", "options", "words"),
    [
        ("gone.mp4", {}, "no file .*gone.mp4"),
        ("broken.mp4", {}, "broken.mp4.* cannot be shown"),
        (None, {"video_start": 1.0}, "`video_start` cannot be honoured"),
        (None, {"fps": 1.0, "num_frames": 4}, "`num_frames` and `fps`"),
        (None, {"num_frames": 40}, "num_frames=40"),
        (None, {"max_frames": 4}, "limit the frames that `fps` takes"),
        (None, {"total_pixels": 10_000}, "takes no `total_pixels`"),
    ],
)
def test_a_bad_row_is_named(files, tmp_path, trainer, cell, options, words):
    (tmp_path / "broken.mp4").write_bytes(Path(files[0]).read_bytes()[:200])
    rows = datasets.Dataset.from_list(rows_of(trainer, [files[0], str(tmp_path / cell) if cell else files[1]]))
    rows = rows.add_column("chat_template_kwargs", [{"fps": None}, options | {"unused": 1}]) if options else rows
    with pytest.raises(ValueError, match=f"vlfix: the video of row 1 .*{words}"):
        training_error(trainer, QWEN, rows, [])


def test_a_lost_frame_and_sizes_that_cannot_share_a_batch(files):
    with pytest.raises(ValueError, match=r"vlfix: the video of row 0 .*gone\.png"):
        training_error(
            "GRPO", QWEN, datasets.Dataset.from_list(rows_of("GRPO", [["gone.png"] * 2, ["lost.png"] * 2])), []
        )
    sizes = [{"height": side, "width": side} for side in (28, 56)]
    parts = [{"type": "video", "video": files[0], "size": size, "num_frames": 2} for size in sizes]
    with pytest.raises(ValueError, match="vlfix: this model takes one `size`"):
        training_error("GRPO", "llava_onevision", as_they_are([{"prompt": asking(*parts)}] * 2), [])


@pytest.mark.parametrize("trainer", ["GRPO", "SFT"])
@pytest.mark.parametrize("name", ["gone.mp4", "broken.mp4"])
def test_a_bad_file_that_datasets_opens_is_named(files, tmp_path, trainer, name):
    (tmp_path / "broken.mp4").write_bytes(Path(files[0]).read_bytes()[:200])
    rows = datasets.Dataset.from_list(rows_of(trainer, [files[0], str(tmp_path / name)]))
    with pytest.raises(Exception, match=f"vlfix: the video of row 1 .*{name}"):
        training_error(trainer, QWEN, rows.cast_column("video", datasets.Video()), [])


def test_without_a_decoder(files):
    failing = mock.patch.object(video_processing_utils, "load_video", side_effect=ImportError("backend"))
    with failing, pytest.raises(ValueError, match="pip install torchcodec"):
        training_error("SFT", QWEN, datasets.Dataset.from_list(rows_of("SFT", files)), [])


def decoded_clips():
    return [each for each in gc.get_objects() if type(each) is Clip and each._decoded]


def test_each_file_is_decoded_once_and_freed_after_its_last_loss(files, tmp_path):
    sizes = {"num_generations": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    passes = {"num_iterations": 2, "max_steps": 2, "beta": 0.0}
    trainer = trainer_on("GRPO", QWEN, stored("bytes", "GRPO", files, tmp_path), tmp_path, **sizes, **passes)
    with mock.patch.object(video_processing_utils, "load_video", wraps=video_processing_utils.load_video) as load:
        calls = calls_with_pixels(trainer)
    assert load.call_count == 2 and len(calls) > 8 and max(error_in(call, rights(files)) for call in calls) == 0
    assert not decoded_clips()


def test_a_clip_keeps_its_bytes_and_its_options_in_a_pickle(files):
    clip = pickle.loads(pickle.dumps(Clip(Path(files[0]).read_bytes(), {"fps": 1})))
    assert Path(clip).read_bytes() == Path(files[0]).read_bytes() and clip.options == {"fps": 1}


def test_a_call_of_ones_own_keeps_its_bits(files):
    found = encoded_alone(tiny("qwen3_vl")[1], files[0], num_frames=4)
    vlfix.undo()
    assert all(map(torch.equal, found.values(), encoded_alone(tiny("qwen3_vl")[1], files[0], num_frames=4).values()))
