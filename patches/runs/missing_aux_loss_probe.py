"""The probe of missing-aux-loss."""

from collections.abc import Iterator

import torch
from trl import GRPOConfig

from vlfix._lab.case import Case, case
from vlfix._lab.steps.alone import checked_reference, gradient_gap
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._seams.upstream import Tensor


def _balancing_loss(router_logits: list[Tensor], chosen: int) -> Tensor:
    """Returns the Switch Transformer's loss: each expert's share of the tokens, times its mean probability."""
    probabilities = torch.cat(router_logits).softmax(-1)
    experts = probabilities.shape[1]
    shares = torch.nn.functional.one_hot(probabilities.topk(chosen).indices, experts).sum(1).float().mean(0)
    return experts * (shares * probabilities.mean(0)).sum()


def step_error(family: str) -> float:
    """Measures a step with one sample to a micro-batch, against each sample alone with that loss added."""
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    plan = Plan(family, ["s", "s"], settings=sizes | {"router_aux_loss_coef": 1.0})
    reference, seen = checked_reference(plan), take_step(plan)
    config, routed = reference.bare.config.get_text_config(), list[Tensor]()
    for module in [module for module in reference.bare.modules() if type(module).__name__.endswith("Router")]:
        module.register_forward_hook(
            lambda router, inputs, _: routed.append(inputs[0].flatten(0, -2) @ router.weight.T)
        )
    logps = {}
    for draw, row in seen.rows.items():
        routed.clear()
        logps[draw] = reference.logps(row, draw), _balancing_loss(routed, config.num_experts_per_tok)
    added = torch.stack([loss for _, loss in logps.values()]).mean()
    right = reference.gradient({draw: row_logps for draw, (row_logps, _) in logps.items()}, seen.advantages, added)
    return gradient_gap(seen.gradient, right)


def cases() -> Iterator[Case]:
    if "router_aux_loss_coef" in GRPOConfig.__dataclass_fields__:
        yield case(step_error, "llama4")
