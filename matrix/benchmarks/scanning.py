"""What a large dataset costs: in a trainer's constructor, and in `scan`."""

import contextlib
import functools
import io
import resource
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import datasets
import torch
import trl

import vlfix
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import noise_image

from .measure import Row, row, seconds

_FOLDER = tempfile.TemporaryDirectory()


def _rows(count: int) -> Any:
    """Each part has an `image` key, as Arrow gives it once any part has, so the constructor must look for a source."""
    image: Any = noise_image(0, (128, 96))
    image.save(path := f"{_FOLDER.name}/image.jpg")
    parts = [{"type": "image", "image": None}, {"type": "text", "text": "What is in it?"}]
    turns = [{"role": "user", "content": parts}, {"role": "assistant", "content": [{"type": "text", "text": "Noise"}]}]
    rows = datasets.Dataset.from_dict({"messages": [turns] * count, "image": [path] * count})
    return rows.cast_column("image", datasets.Image())


def _trainer(rows: Any) -> Any:
    model, processor = tiny("llava")
    config = trl.SFTConfig(_FOLDER.name, use_cpu=True, bf16=False, report_to="none", per_device_train_batch_size=8)
    return trl.SFTTrainer(model, config, train_dataset=rows, processing_class=processor)


def building() -> Iterator[Row]:
    vlfix.apply()
    _trainer(_rows(8))
    rows, start = _rows(100_000), time.process_time()
    _trainer(rows)
    yield row("Building an SFTTrainer on 100,000 rows: CPU seconds", time.process_time() - start, "under 0.3")


def scan() -> Iterator[Row]:
    torch.set_num_threads(1)
    vlfix.apply()
    times, peaks = [], []
    for trainer in [_trainer(_rows(count)) for count in (10_000, 100_000)]:
        with contextlib.redirect_stdout(io.StringIO()):
            times.append(seconds(functools.partial(vlfix.scan, trainer)))
        peaks.append(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    loader = _trainer(_rows(10_000)).get_train_dataloader()
    what = "`scan` of 10,000 rows of 128 by 96 JPEGs, in two processes, over SFT's loader in batches of 8"
    yield row(f"{what}: time", times[0] / seconds(lambda: sum(1 for _ in loader)), "at most 1")
    yield row("`scan` of 100,000 rows over 10,000: time", times[1] / times[0], "about 10")
    yield row("The same: a worker's peak memory", peaks[1] / peaks[0], "about 1")
