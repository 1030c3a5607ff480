"""The probe of unseen-columns."""

from collections.abc import Iterator

import datasets

from vlfix._lab.case import Case, case, refusal
from vlfix._lab.training import RecordingTrainer, dataset
from vlfix._seams.trainers.rows import in_parts


def _other_name(family: str) -> float:
    columns = dataset()[:]
    columns |= {"img": columns.pop("image"), "prompt": list(map(in_parts, columns["prompt"]))}
    return refusal(RecordingTrainer(family, datasets.Dataset.from_dict(columns)).run, "`img` holds images")


def cases() -> Iterator[Case]:
    yield case(_other_name, "llava")
