"""The probe of skipped-balancing."""

from collections.abc import Iterator

import torch

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.alone import Reference, gradient_gap
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._seams.upstream import Tensor


def _balancing_loss(router_logits: list[Tensor], chosen_per_token: int) -> Tensor:
    shares = torch.cat(router_logits).softmax(-1)
    chosen = torch.zeros_like(shares).scatter(1, shares.topk(chosen_per_token).indices, 1)
    return shares.shape[1] * (chosen.mean(0) * shares.mean(0)).sum()


def _one_sample_at_a_time(family: str) -> float:
    settings = {"router_aux_loss_coef": 1.0, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    plan = Plan(family, ["s", "w"], settings=settings)
    seen, reference, routed = take_step(plan), Reference(plan), list[Tensor]()
    for name, router in reference.bare.named_modules():
        if name.endswith("mlp.gate"):
            router.register_forward_hook(
                lambda gate, inputs, _: routed.append(inputs[0].flatten(0, -2) @ gate.weight.T)
            )
    logps, losses = {}, []
    for draw, row in seen.rows.items():
        routed.clear()
        logps[draw] = reference.logps(row, draw)
        losses.append(_balancing_loss(routed, reference.bare.config.get_text_config().num_experts_per_tok))
    return gradient_gap(seen.gradient, reference.gradient(logps, seen.advantages, torch.stack(losses).mean()))


def cases() -> Iterator[Case]:
    for family in present("qwen3_vl_moe") if has_trl(">=1.7") else ():
        yield case(_one_sample_at_a_time, family)
