"""The probe of balancing-loss."""

from collections.abc import Iterator

import torch
import transformers

from vlfix._engine.stack import is_loaded_within
from vlfix._lab.case import Case, case, relative_gap
from vlfix._lab.families.parts import FIRST_WORD, text_settings
from vlfix._lab.models import Hardware, enable_checkpointing, gradients, randomise_weights
from vlfix._seams.upstream import Tensor


def _gradient_of_the_loss(family: str, mode: str) -> float:
    """Against the Switch Transformer's formula, on logits that are worked out from each router's input."""
    config = transformers.AutoConfig.for_model(family, **text_settings(num_local_experts=4, num_experts_per_tok=2))
    model = randomise_weights(transformers.AutoModelForCausalLM.from_config(config)).to(Hardware.device).train()
    ids, routed = torch.arange(FIRST_WORD, FIRST_WORD + 9, device=Hardware.device)[None], list[Tensor]()
    routers = [module for name, module in model.named_modules() if name.endswith(".gate")]
    hooks = [
        each.register_forward_pre_hook(lambda router, args: routed.append(args[0] @ router.weight.T))
        for each in routers
    ]
    model(input_ids=ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    probabilities = torch.cat([logits.flatten(0, -2) for logits in routed]).softmax(-1)
    shares = torch.nn.functional.one_hot(probabilities.topk(2).indices, 4).sum(1).float().mean(0)
    (4 * shares * probabilities.mean(0)).sum().backward()
    right = gradients(model)
    model.zero_grad()
    enable_checkpointing(model, reentrant=mode == "reentrant")
    output = model(input_ids=ids, use_cache=False, output_router_logits=True)
    (output.aux_loss + 0 * output.logits.sum()).backward()
    return relative_gap(gradients(model), right)


def cases() -> Iterator[Case]:
    for mode in ("reentrant", "plain") if is_loaded_within("transformers", ">=4.57") else ():
        yield case(_gradient_of_the_loss, "mixtral", mode)
