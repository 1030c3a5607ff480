"""The same checks for a model and a batch, in a loop that has no `Trainer`."""

import contextlib
import re
from collections.abc import Mapping

import torch
from torch.utils._pytree import tree_map_only

from vlfix._seams.hooks import overridden
from vlfix._seams.models import submodules
from vlfix._seams.trainers.redeeming import inputs_taken
from vlfix._seams.upstream import Module
from vlfix._verify.calls import ModelCall, media_in
from vlfix._verify.conclusion import conclude
from vlfix._verify.examination import Examination
from vlfix._verify.passes import ExtraPasses
from vlfix._verify.policy import Policy
from vlfix._verify.verdicts import Verification, worst

_THROUGH_KWARGS = re.compile("cu_seq_lens_[qk]|max_length_[qk]|seq_idx|.*token_type_ids")


def verify_batch(model: Module, batch: Mapping[str, object], on_failure: str) -> Verification:
    policy = Policy(model)
    examination = Examination(policy)
    # A loop's batch also holds what its loss needs, such as advantages.
    taken = inputs_taken(policy.core) | media_in(batch).keys()
    inputs = {name: value for name, value in batch.items() if name in taken or _THROUGH_KWARGS.fullmatch(name)}
    if policy.devices and not policy.is_sharded:  # FSDP and DeepSpeed place their own, and may keep weights on the CPU
        inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(policy.devices[0]), inputs)
    if not policy.obstacle:
        if (call := ModelCall.of(model if policy.is_sharded else policy.model, inputs)) is None:
            raise ValueError(
                "vlfix.verify needs a batch with `input_ids` of the shape (rows, tokens), or `inputs_embeds`, and "
                f"without a cache. Pass the keyword arguments of the model's forward. This one has: {', '.join(batch)}."
            )
        with contextlib.ExitStack() as stack:
            for module in submodules(model):  # checkpointing acts only in training mode
                stack.enter_context(overridden(module, training=True))
            examination.look_at_a_batch(call)
    if inputs.get("labels") is not None and (not policy.obstacle or policy.is_an_encoder_decoder):
        call = ModelCall(model if policy.is_sharded else policy.model, inputs)
        with torch.no_grad(), ExtraPasses(policy, call).without_a_trace(with_noise=False):
            output = call.module(**tree_map_only(torch.Tensor, torch.clone, inputs))
        examination.labels.see(inputs, output, has_them=True)
        examination.labels.end_the_step(policy.of_each_rank)
    checks = examination.finish(obstacle=policy.obstacle)
    verification = Verification([worst(same) for same in zip(*policy.of_each_rank(checks), strict=True)])
    conclude(verification, policy, None, on_failure)
    return verification
