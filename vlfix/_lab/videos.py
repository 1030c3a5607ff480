"""Small video files, and what a trainer shows its model of them."""

import contextlib
import copy
import importlib
import importlib.util
import io
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch

from vlfix._engine.call import Call
from vlfix._engine.records import Wrap
from vlfix._engine.seam import bind
from vlfix._lab.case import Batch, gap
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.answers import with_answers
from vlfix._lab.steps.plan import noise_image
from vlfix._seams import places
from vlfix._seams.upstream import Processor

_QUIET = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
_ANSWER = [{"role": "assistant", "content": [{"type": "text", "text": "A ball"}]}]


def has_a_decoder() -> bool:
    return all(map(importlib.util.find_spec, ("av", "torchcodec")))


def noise_frames(seed: int, count: int, size: tuple[int, int] = (64, 64)) -> Any:
    return numpy.stack([numpy.array(noise_image(seed + frame, size)) for frame in range(count)])


def write_video(path: Path | str, frames: Any, rate: int) -> str:
    """Writes an H.264 file."""
    av = importlib.import_module("av")
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=rate, width=frames[0].shape[1], height=frames[0].shape[0])
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())
    return str(path)


def asking(*media: Mapping[str, object], words: str = "What moves?") -> list[dict[str, Any]]:
    return [{"role": "user", "content": [*media, {"type": "text", "text": words}]}]


def answers_for(trainer: str) -> dict[str, object]:
    other = [{"role": "assistant", "content": [{"type": "text", "text": "No"}]}]
    cells: dict[str, dict[str, object]] = {
        "SFT": {"completion": _ANSWER},
        "DPO": {"chosen": _ANSWER, "rejected": other},
        "KTO": {"completion": _ANSWER, "label": True},
    }
    return cells.get(trainer, {})


def trainer_on(name: str, family: str, dataset: Any, folder: str, processor: Processor = None, **settings: Any) -> Any:
    """Returns a trainer that takes one step, at a learning rate of 0, on two rows."""
    trl, (model, default_processor) = importlib.import_module("trl"), tiny(family)
    is_online = name in ("GRPO", "RLOO")
    config, rewards = getattr(trl, f"{name}Config"), settings.pop("reward_funcs", None)
    defaults: dict[str, object] = {"use_cpu": True, "bf16": False, "max_steps": 1, "learning_rate": 0.0}
    defaults |= {"beta": 0.0 if is_online else 0.1}
    defaults |= {"per_device_train_batch_size": 4 if is_online else 2, "gradient_accumulation_steps": 1}
    defaults |= {"num_generations": 2, "max_completion_length": 2 if is_online else None, "shuffle_dataset": False}
    defaults |= {"max_length": None, "max_prompt_length": None}
    known = {key: value for key, value in (_QUIET | defaults).items() if key in config.__dataclass_fields__}
    more: dict[str, Any] = {} if is_online or name == "SFT" else {"ref_model": tiny(family)[0]}
    more |= {"reward_funcs": rewards or (lambda prompts, **_: [0.0] * len(prompts))} if is_online else {}
    processor = with_answers(processor or default_processor, has_an_end=name != "DPO" or has_trl(">=0.29"))
    arguments = config(folder, **known | settings)
    return getattr(trl, f"{name}Trainer")(
        model, args=arguments, train_dataset=dataset, processing_class=processor, **more
    )


def calls_with_pixels(trainer: Any) -> list[Batch]:
    """Trains, and returns the inputs of each call in which the model's backbone was given pixels."""
    calls: list[Batch] = []

    def note(call: Call) -> None:
        inputs = {name: value for name, value in call.by_name().items() if value is not None and name != "self"}
        if call.instance is backbone and any("pixel" in name for name in inputs):
            calls.append(inputs)

    # A hook on the module would come before the fixes, and see their tickets.
    backbone, last = trainer.model.model, Wrap("", prepare=note, place=max(places.Forward) + 1)
    seam = bind(next(cls for cls in type(backbone).__mro__ if "forward" in vars(cls)), "forward", last)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.train()
    finally:
        seam.discard(last)
    return calls


def encoded_alone(processor: Processor, video: Any, **options: Any) -> Batch:
    """The reference: the processor, given that one video."""
    text = processor.apply_chat_template(asking({"type": "video"}), add_generation_prompt=True, tokenize=False)
    processor = copy.deepcopy(processor)
    if options.keys() & {"fps", "num_frames"}:
        vars(processor.video_processor).update(fps=None, num_frames=None, do_sample_frames=True)
    return dict(processor(text=[text], videos=[[video]], add_special_tokens=False, return_tensors="pt", **options))


def pixels_of(batch: Batch) -> Any:
    return batch["pixel_values_videos" if "pixel_values_videos" in batch else "pixel_values"].flatten()


def error_in(call: Batch, rights: Sequence[Batch]) -> float:
    """Returns how far a call's pixels are from the videos', which it may hold in any order and several times."""
    pixels, worst = pixels_of(call), 0.0
    for row in call["input_ids"].tolist():
        text = "".join(map(chr, row))
        fitting = [right for right in rights if "".join(map(chr, right["input_ids"][0].tolist())) in text]
        candidates = [each for each in map(pixels_of, fitting) if len(each) <= len(pixels)]
        if not candidates:
            return torch.inf
        nearest = min(candidates, key=lambda each: gap(pixels[: len(each)], each))
        worst, pixels = max(worst, gap(pixels[: len(nearest)], nearest)), pixels[len(nearest) :]
    return torch.inf if len(pixels) else worst


def training_error(name: str, family: str, dataset: Any, rights: Sequence[Batch], **settings: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        calls = calls_with_pixels(trainer_on(name, family, dataset, folder, **settings))
    return max((error_in(call, rights) for call in calls), default=torch.inf)
