"""The probe of sharded-reference."""

import functools
from collections.abc import Iterator

import accelerate
import torch
import trl.models.utils

from vlfix._engine.releases import matches
from vlfix._engine.stack import detect
from vlfix._lab.case import Case, case, gap
from vlfix._lab.models import build, logits
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.samples import padded, two_prompts


def _error(family: str, _rank: int) -> float:
    """Measures the reference model. The accelerator is given FSDP2's settings, which it takes itself only on a GPU."""
    accelerator, batch = accelerate.Accelerator(cpu=True), padded(two_prompts(family))
    accelerator.state.device = accelerate.PartialState().device = torch.device("cpu")  # FSDP1 rejects `cpu:0`
    accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    accelerator.state.parallelism_config = accelerate.ParallelismConfig(dp_shard_size=2)
    accelerator.state.device_mesh = accelerator.state.parallelism_config.get_device_mesh("cpu")
    sharded = trl.models.utils.prepare_fsdp(build(family).cpu(), accelerator)
    with torch.no_grad():
        return gap(logits(sharded, batch), logits(build(family).eval(), batch))


def _reference(family: str) -> float:
    return float(max(on_two_ranks(functools.partial(_error, family), patience=5)))


def cases() -> Iterator[Case]:
    if matches({"trl": "<0.29", "torch": ">=2.9"}, detect()) and hasattr(accelerate, "ParallelismConfig"):
        yield case(_reference, "llava")
