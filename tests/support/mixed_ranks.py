"""Two ranks with unlike media. One SGD step moves each weight by its gradient, however it is sharded."""

import functools

import torch
from ranks import flat

from vlfix._lab.case import relative_gap
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.steps.alone import Reference, gradient_gap
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step

RATE = 64.0  # so that the move is larger than the rounding of a bf16 weight
SGD = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
# The first half goes to rank 0.
MIXES = {"video": ("qwen2_5_vl", "v s - -"), "tiles": ("llava_onevision", "- - sw t")}
PICTURES = ("qwen2_5_vl", "s w - -")


def _step(make_plan, prepare, weights_of, _rank):
    trainers = []
    seen = take_step(make_plan(), lambda trainer: (trainers.append(trainer), prepare(trainer)))
    return seen.rows, seen.advantages, {name: value.tolist() for name, value in weights_of(trainers[0]).items()}


def step_error(mix, prepare, weights_of, settings=dict, per_weight=True, **options):
    family, rows = MIXES.get(mix, PICTURES)
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    plan = functools.partial(Plan, family, rows.split(), source="messages" if mix in MIXES else "column", **options)
    results = on_two_ranks(
        functools.partial(_step, lambda: plan(settings=SGD | sizes | settings()), prepare, weights_of)
    )
    rows, advantages = ({**results[0][part], **results[1][part]} for part in (0, 1))
    reference = Reference(plan())
    right = reference.gradient({draw: reference.logps(row, draw) for draw, row in rows.items()}, advantages)
    before = dict(reference.model.named_parameters())
    moves = [{name: (before[name].detach() - torch.tensor(own[name])) / RATE for name in right} for *_, own in results]
    if per_weight:
        return max(gradient_gap(move, right) for move in moves)
    return max(relative_gap(flat(move.values()), flat(right.values())) for move in moves)
