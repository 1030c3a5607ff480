"""Two ranks with unlike media. One SGD step moves each weight by its gradient, however it is sharded."""

import functools
import re
from collections.abc import Callable
from typing import Any

from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from vlfix._lab.case import relative_gap
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.steps.alone import Reference, gradient_gap
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._lab.steps.rounding import flat, in_half_precision
from vlfix._seams.upstream import Tensor

RATE = 64.0  # so that the move is larger than the rounding of a bf16 weight
SGD = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
# The first half goes to rank 0.
_IMAGES = "s w - -"


def whole_weights(trainer: Any) -> dict[str, Tensor]:
    from torch.distributed.fsdp import FullyShardedDataParallel

    if trainer.is_deepspeed_enabled:
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(list(trainer.model.parameters()))
    else:
        gathered = FullyShardedDataParallel.summon_full_params(trainer.model_wrapped)
    with gathered:
        weights = {re.sub(r"_\w+_wrapped_module\.", "", name): w for name, w in trainer.model.named_parameters()}
        return {name: getattr(w, "full_tensor", w.detach)().clone() for name, w in weights.items()}


def _step(plan: Any, settings: Any, prepare: Any, weights_of: Any, _rank: int) -> Any:
    trainers: list[Any] = []

    def keep(trainer: Any) -> None:
        trainers.append(trainer)
        prepare(trainer)

    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    seen = take_step(plan(settings=SGD | sizes | settings()), keep)
    return seen.rows, seen.advantages, {name: value.tolist() for name, value in weights_of(trainers[0]).items()}


def step_error(
    family: str,
    prepare: Callable[[Any], object],
    weights_of: Callable[[Any], dict[str, Tensor]],
    settings: Callable[[], dict[str, Any]] = dict,
    in_bf16: bool = False,
    on_gpu: bool = False,
    is_the_only_rank: bool = False,
    rows: str = _IMAGES,
    **options: Any,
) -> float:
    """Returns the step's error.

    On each rank, `settings` is called, and `prepare` gets the trainer before it starts.

    In fp32 the result is the worst weight's relative gap. In bf16 it is the gap of all weights over the one that
    rounding gives the reference itself.
    """
    plan = functools.partial(Plan, family, rows.split(), **options)
    step = functools.partial(_step, plan, settings, prepare, weights_of)
    results = [step(0)] if is_the_only_rank else on_two_ranks(step, on_gpu=on_gpu)
    unset_hf_deepspeed_config()  # or the reference would be built under `zero.Init`
    row_of, advantages = ({**results[0][part], **results[-1][part]} for part in (0, 1))
    reference = Reference(plan())
    right = reference.gradient({draw: reference.logps(row, draw) for draw, row in row_of.items()}, advantages)
    before = {name: weight.detach() for name, weight in reference.model.named_parameters()}
    moves = [
        {name: (before[name] - before[name].new_tensor(after[name])) / RATE for name in right} for *_, after in results
    ]
    if not in_bf16:
        return max(gradient_gap(move, right) for move in moves)
    error = max(relative_gap(flat(move.values()), flat(right.values())) for move in moves)
    _, rounded = in_half_precision(plan(), row_of, advantages, has_bf16_weights=True)
    return error / relative_gap(flat(rounded.values()), flat(right.values()))
