"""The probe of unseen-columns."""

import warnings
from collections.abc import Iterator

import datasets

from vlfix._engine.messages import VlfixWarning
from vlfix._lab.case import Case, case
from vlfix._lab.training import RecordingTrainer, dataset
from vlfix._seams.trainers.rows import in_parts


def _other_name(family: str) -> float:
    columns = dataset()[:]
    columns |= {"img": columns.pop("image"), "prompt": list(map(in_parts, columns["prompt"]))}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        RecordingTrainer(family, datasets.Dataset.from_dict(columns)).run()
    return abs(sum(each.category is VlfixWarning and "`img`" in str(each.message) for each in caught) - 1)


def cases() -> Iterator[Case]:
    yield case(_other_name, "llava")
