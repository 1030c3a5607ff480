"""Two ranks with unlike media. One SGD step at rate 1 moves each weight by its gradient, however it is sharded."""

import functools

import torch

from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.steps.alone import Reference, gradient_gap
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step

SGD = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant"}
# The first half goes to rank 0.
MIXES = {"video": ("qwen2_5_vl", "v s - -"), "tiles": ("llava_onevision", "- - sw t")}


def _step(make_plan, prepare, weights_of, _rank):
    trainers = []
    seen = take_step(make_plan(), lambda trainer: (trainers.append(trainer), prepare(trainer)))
    return seen.rows, seen.advantages, {name: value.tolist() for name, value in weights_of(trainers[0].model).items()}


def step_error(mix, prepare, weights_of, settings=dict, **options):
    family, rows = MIXES[mix]
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    plan = functools.partial(Plan, family, rows.split(), source="messages", **options)
    results = on_two_ranks(
        functools.partial(_step, lambda: plan(settings=SGD | sizes | settings()), prepare, weights_of)
    )
    rows, advantages = ({**results[0][part], **results[1][part]} for part in (0, 1))
    reference = Reference(plan())
    right = reference.gradient({draw: reference.logps(row, draw) for draw, row in rows.items()}, advantages)
    before = dict(reference.model.named_parameters())
    moves = [{name: before[name].detach() - torch.tensor(after[name]) for name in right} for _, _, after in results]
    return max(gradient_gap(move, right) for move in moves)
