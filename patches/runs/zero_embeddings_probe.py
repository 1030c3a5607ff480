"""The probe of zero-embeddings. It uses the stand-in that starts DeepSpeed on a CPU."""

import functools
import importlib.util
import tempfile
from collections.abc import Iterator

import transformers

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.shrinking import tiny
from vlfix._lab.stand_ins import sharding


def _error_of_a_rank(family: str, folder: str, _rank: int) -> float:
    import deepspeed

    model = tiny(family)[0]
    arguments = transformers.TrainingArguments(folder, report_to="none", **sharding.arguments("zero3"))
    arguments.hf_deepspeed_config.trainer_config_finalize(arguments, model, 1)
    weight = model.from_pretrained(folder).get_input_embeddings().weight
    with deepspeed.zero.GatheredParameters([weight]):
        return gap(weight, model.get_input_embeddings().weight)


def _loaded_under_zero_3(family: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        tiny(family)[0].save_pretrained(folder)
        return float(max(on_two_ranks(functools.partial(_error_of_a_rank, family, folder))))


def cases() -> Iterator[Case]:
    for family in present("gemma3") if importlib.util.find_spec("deepspeed") else ():
        yield case(_loaded_under_zero_3, family)
