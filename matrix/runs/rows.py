"""A run's rows, and the completions that its rollouts are steered to. The trainer and the reference both read these."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from vlfix._lab.steps.plan import noise_image
from vlfix._lab.videos import noise_frames, write_video

from ..environments import HOME
from .settings import Run

ROWS_IN_A_STEP = 4
_SIZES = {"s": (64, 64), "w": (128, 64), "t": (64, 96)}
# A letter for each of a row's media. On two ranks, the first half of a step's rows goes to the first.
_MEDIA = {
    "mixed": "s w t s  w s s t",
    "several": "sw t s wt  t ss w s",
    "text_row": "w - s t  s t - w",
    "text_rank": "w st - -  - - s w",
    "text": "- - - -  - - - -",
    "video": "v s - v  s - v v",
    "files": "f s - f  s - f f",
}
_QUESTIONS = ("Hi", "What is it?", "Count them", "Say all that you see", "Why?", "And this one?", "Name it", "Go on")
_CALLS = (0, 1, 2, 0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0)
"""How many calls each completion makes. The ranks differ, and in the second step one makes none."""
_TIED = (1, 4, 5)
"""The rows whose completions may earn one reward. In the second step, they are all of the first rank's."""
CALL = ('({"name":"look","arguments":{"of":', "}})")
"""What stands before and after a call's number. Each is one token, which keeps the rollouts short."""
Part = dict[str, Any]
_OF_SLOTS: dict[str, Part] = {"column": {}, "indexed": {"index": 0, "text": ""}, "both": {"image": "original.jpg"}}
"""What a part holds beside its type, where the medium is in a column."""


FRAMES_OF_A_FILE = 4
"""Of its eight. That is two a second, which the early processors of Qwen2.5-VL take for granted."""


def _video_file(seed: int) -> str:
    """Every process of a run reads the same file."""
    if not (path := HOME / f"clip-{seed}.mp4").exists():
        Path(write_video(path.with_suffix(f".{os.getpid()}.mp4"), noise_frames(seed, 8), 4)).replace(path)
    return str(path)


def media(run: Run, row: int) -> list[Part]:
    def part(seed: int, letter: str) -> Part:
        if letter == "f":
            return {"type": "video", "video": _video_file(seed)}
        if letter != "v":
            return {"type": "image", "image": noise_image(seed, _SIZES[letter])}
        return {"type": "video", "video": noise_frames(seed, 4)}

    letters = _MEDIA[run.data].split()[row].strip("-")
    return [part(100 * row + 10 * place, letter) for place, letter in enumerate(letters)]


def question(row: int) -> str:
    return f"{row}# {_QUESTIONS[row]}"


def text(words: str) -> Part:
    return {"type": "text", "text": words}


def answer(number: int) -> str:
    return chr(ord("A") + number) + "xyz"[: number % 4]


def is_desirable(row: int) -> bool:
    return row % 3 != 1


def tool_result(run: Run, number: int) -> list[Part]:
    return [{"type": "image", "image": noise_image(number, _SIZES["t"])} if run.tools == "image" else text("seen")]


@dataclass(frozen=True)
class Completion:
    run: Run
    row: int
    copy: int

    @property
    def number(self) -> int:
        return 2 * self.row + self.copy

    @property
    def turns(self) -> list[str]:
        """What the model writes. A tool's result follows each but the last."""
        call = f"{CALL[0]}{self.number}{CALL[1]}<eos>"
        calls = _CALLS[self.number if self.run.group > 1 else self.row] if self.run.tools != "no" else 0
        return [call] * calls + [f"{answer(self.number)}<eos>"]

    @property
    def reward(self) -> float:
        return 1.0 if self.run.rewards == "tied" and self.row in _TIED else self.number**2 % 7 / 4 + self.copy / 8


def rows_of_step(run: Run, step: int) -> range:
    first = ROWS_IN_A_STEP * (step // int(run.iterations))
    return range(first, first + ROWS_IN_A_STEP)


def micro_batch_size(run: Run) -> int:
    return ROWS_IN_A_STEP * run.group // run.rank_count if run.micro == "all" else int(run.micro)


def _cells(run: Run, row: int, folder: str) -> dict[str, Any]:
    parts, cells = media(run, row), dict[str, Any](row=row)
    if run.record == "names":
        cells |= {"path": "docs/logo.png" if row == 2 else "a.py", "topic": "a.gif" if row == 1 else "Taxes"}
    for place, part in enumerate(parts) if run.source in ("path", "openai") else ():
        part["image"].save(path := f"{folder}/{row}-{place}.png")
        parts[place] = (
            part | {"image": path} if run.source == "path" else {"type": "image_url", "image_url": {"url": path}}
        )
    if run.source in _OF_SLOTS and run.data != "text":
        kinds = ("image", "video") if run.data in ("video", "files") else ("image",)
        cells |= {f"{kind}s": [part[kind] for part in parts if kind in part] for kind in kinds}
        parts = [{"type": part["type"], **_OF_SLOTS[run.source]} for part in parts]
    if run.data == "files":
        parts = [part | {"nframes": FRAMES_OF_A_FILE} if part["type"] == "video" else part for part in parts]

    def said(number: int) -> list[Part]:
        return [{"role": "assistant", "content": [text(answer(number))]}]

    cells["prompt"] = [{"role": "user", "content": [*parts, text(question(row))]}]
    answers: dict[str, dict[str, object]] = {
        "SFT": {"completion": said(row)},
        "DPO": {"chosen": said(row), "rejected": said(row + 9)},
        "KTO": {"completion": said(row), "label": is_desirable(row)},
    }
    return cells | answers.get(run.trainer, {})


def dataset(run: Run, folder: str, count: int) -> Any:
    order = list(range(count))
    if run.rank_count == 2 and run.micro == "1" and not run.is_online:  # accelerate deals the micro-batches out in turn
        order = [row + (0, 1, -1, 0)[row % 4] for row in order]
    rows = [_cells(run, row, folder) for row in order]
    if run.data != "video" and (run.source != "inline" or run.data == "text"):
        stored = datasets.Dataset.from_list(rows)
        return stored.cast_column("videos", datasets.List(datasets.Video())) if run.data == "files" else stored

    def columns(batch: dict[str, list[int]]) -> dict[str, list[Any]]:
        return {name: [copy.deepcopy(rows[row][name]) for row in batch["row"]] for name in rows[0]}

    # Arrow cannot hold an image inside a message.
    return datasets.Dataset.from_dict({"row": range(count)}).with_transform(columns)
