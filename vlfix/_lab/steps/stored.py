"""A plan's rows in the forms that people store and write, each of which must train as the clean rows do."""

import copy
import io
import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets

from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.alone import checked_reference
from vlfix._lab.steps.judge import compare
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._seams.upstream import Module

Form = Callable[[dict[str, str], Any, str], dict[str, Any]]
"""Makes a row from the part that holds its question, its image, and that image's file."""


def _asks(*parts: Any) -> list[dict[str, object]]:
    """Gives each part every key, as Arrow does. Newer releases of datasets would store unlike parts as JSON."""
    keys = dict.fromkeys(key for part in parts for key in part)
    return [{"role": "user", "content": [keys | part for part in parts]}]


def _as_bytes(image: Any) -> bytes:
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


FORMS: dict[str, Form] = {
    "a path in the prompt": lambda words, _, file: {"prompt": _asks({"type": "image", "image": file}, words)},
    "a url part": lambda words, _, file: {"prompt": _asks({"type": "image", "url": file}, words)},
    "a slot, and a path": lambda words, _, file: {
        "prompt": _asks({"type": "image", "image": None}, words),
        "image": file,
    },
    "parts with no slot": lambda words, _, file: {"prompt": _asks(words), "image": file},
    "a list in image": lambda words, _, file: {"prompt": _asks({"type": "image"}, words), "image": [file]},
    "one path in images": lambda words, _, file: {"prompt": _asks({"type": "image"}, words), "images": file},
    "bytes in the prompt": lambda words, image, _: {
        "prompt": _asks({"type": "image", "image": {"bytes": _as_bytes(image), "path": None}}, words)
    },
    "bytes in a column": lambda words, image, _: {"prompt": _asks({"type": "image"}, words), "image": _as_bytes(image)},
}
NOT_FOR_JSON = ("bytes in the prompt", "bytes in a column")
STORES = ("arrow", "parquet", "json", "stream")


def _stored(rows: list[dict[str, Any]], store: str, folder: str) -> object:
    if store == "json":
        Path(path := f"{folder}/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return datasets.Dataset.from_json(path, cache_dir=folder)
    dataset = datasets.Dataset.from_list(rows)
    if store == "parquet":
        dataset.to_parquet(path := f"{folder}/rows.parquet")
        return datasets.Dataset.from_parquet(path, cache_dir=folder)
    return dataset.to_iterable_dataset() if store == "stream" else dataset


def choosing_parts_by_their_keys(family: str) -> tuple[Module, Any]:
    """Returns the tiny model, with a template that tells an image as Qwen's real ones do."""
    model, processor = tiny(family)
    processor = copy.deepcopy(processor)
    by_type = "c['type'] == 'image'"
    processor.chat_template = processor.chat_template.replace(by_type, f"{by_type} or 'image' in c")
    return model, processor


def stored_step(family: str, form: str, store: str) -> Callable[[], float]:
    """Takes the step, and returns its judge."""
    plan = Plan(family, ["s", "w"], maker=lambda: choosing_parts_by_their_keys(family))
    with tempfile.TemporaryDirectory() as folder:
        rows = []
        for row in (0, 1):
            (image := plan.media(row)[0]["image"]).save(file := f"{folder}/{row}.png")
            rows.append({"row": row} | FORMS[form]({"type": "text", "text": plan.question(row)}, image, file))
        seen = take_step(replace(plan, dataset=_stored(rows, store, folder)))
    return lambda: compare(plan, seen, checked_reference(plan)).worst


def stored_error(family: str, form: str, store: str = "arrow") -> float:
    return stored_step(family, form, store)()
