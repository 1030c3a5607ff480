"""One call to the model, by its arguments' names, and how to score it again."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from vlfix._seams.trainers import tickets
from vlfix._seams.upstream import Dtype, Module, Tensor
from vlfix._verify.policy import Policy
from vlfix._verify.verdicts import CannotCheck

Place = tuple[int, int]
"""A row and a column."""
Targets = dict[Place, int]
"""The tokens to score. Each is predicted from the column before its own."""
Scores = dict[Place, float]

_MEDIA = re.compile("pixel|image|video|patch|vision|visual|encoder_outputs|audio|input_features|input_values")
_ABOUT_MEDIA = re.compile("mask|position|grid|size|shape|timestamp")
# These choose what the call returns. The checks want plain logits, and pick the positions themselves.
_ABOUT_THE_LOSS = re.compile(
    "(shift_)?labels|(num_)?logits_to_keep|num_items_in_batch|fused_lm_head|(support|score)_ids|skip_logits"
    "|router_aux_loss_coef|return_token_accuracy|use_token_scaling|return_dict"
)


def media_in(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the inputs that hold pixels, sounds or their features."""

    def holds_media(name: str, value: object) -> bool:
        if tickets.are_tickets(value):
            return any(stub and stub.sample.kinds for stub in tickets.intact_stubs(inputs[name]))
        tensors = [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf) and leaf.ndim > 1 and leaf.numel()]
        return any(tensor.is_floating_point() or "pixel" in name for tensor in tensors)

    named = {name: value for name, value in inputs.items() if _MEDIA.search(name) and not _ABOUT_MEDIA.search(name)}
    return {name: value for name, value in named.items() if holds_media(name, value)}


@dataclass(frozen=True)
class ModelCall:
    module: Module
    inputs: dict[str, Any]
    labels: Tensor | None = None
    logits_to_keep: object = None
    has_plain_log_probs: bool = False
    """It asks TRL's fused head for the raw log-prob of each label."""

    @classmethod
    def of(cls, module: Module, arguments: Mapping[str, Any]) -> "ModelCall | None":
        """Returns None unless the call is given whole sequences."""
        given = {name: value for name, value in arguments.items() if value is not None}
        ids, embeddings = given.get("input_ids"), given.get("inputs_embeds")
        if getattr(ids, "ndim", 0) != 2 and getattr(embeddings, "ndim", 0) != 3:
            return None
        if not given.keys().isdisjoint(("past_key_values", "cache")):
            return None
        inputs = {name: value for name, value in given.items() if not _ABOUT_THE_LOSS.fullmatch(name)}
        if embeddings is not None:  # an extra backward pass would free the graph that made them
            inputs["inputs_embeds"] = embeddings.detach().requires_grad_(embeddings.requires_grad)
        kept = given.get("logits_to_keep", given.get("num_logits_to_keep"))
        is_plain = "fused_lm_head" in given and given.keys().isdisjoint(("support_ids", "shift_labels"))
        return cls(module, inputs, given.get("labels"), kept, is_plain)

    @property
    def shape(self) -> tuple[int, int]:
        rows, width = self.inputs["input_ids" if "input_ids" in self.inputs else "inputs_embeds"].shape[:2]
        return rows, width

    @property
    def has_embeddings(self) -> bool:
        return "inputs_embeds" in self.inputs

    def tokens(self) -> list[list[int]]:
        """Returns the ids. Embeddings have none, and any token's log-prob serves to compare two of their passes."""
        if "input_ids" in self.inputs:
            return self.inputs["input_ids"].tolist()
        rows, width = self.shape
        if self.labels is not None and self.labels.shape == (rows, width):
            return self.labels.clamp(min=-1).tolist()
        return [[-1] * width] * rows

    def with_inputs(self, **changes: object) -> "ModelCall":
        return replace(self, inputs={name: v for name, v in (self.inputs | changes).items() if v is not None})


def _negative(pixels: Tensor, spares_zeros: bool = True) -> Tensor:
    """Returns the pixels' negative, with a pattern."""
    if not pixels.is_floating_point():
        return 255 - pixels
    other = torch.arange(1, pixels.shape[-1] + 1, device=pixels.device).sin().to(pixels.dtype) - pixels.detach()
    return torch.where(pixels != 0, other, pixels.detach()) if spares_zeros else other


def with_other_pixels(call: ModelCall, policy: Policy) -> ModelCall:
    # Zeros stay, since they may be padding, unless this processor makes zeros of black.
    images = getattr(policy.processor, "image_processor", None)
    mean = getattr(images, "image_mean", None)
    is_black = images is not None and not (getattr(images, "do_normalize", False) and any(tree_leaves(mean)))

    def edit(pixels: Tensor) -> Tensor:
        return _negative(pixels, spares_zeros=not is_black)

    if tickets.are_tickets(given := call.inputs.get("pixel_values")):
        stubs = tickets.stubs_of(call.inputs["pixel_values"])
        others = tickets.tickets_for([tickets.Stub(stub.encoder, replace(stub.sample, edit=edit)) for stub in stubs])
        return call.with_inputs(pixel_values=others.to(given.device, given.dtype).view(given.shape))  # type: ignore[union-attr]
    return call.with_inputs(**tree_map_only(torch.Tensor, edit, media_in(call.inputs)))


@dataclass(frozen=True)
class Scored:
    places: Sequence[Place]
    logps: Tensor
    is_at_the_head: bool = False
    """The call gives no logits, so these come from the head's output, before any scale or cap."""
    dtype: Dtype | None = None

    def scores(self) -> Scores:
        return dict(zip(self.places, self.logps.tolist(), strict=True))


def _logps(logits: Tensor, tokens: Sequence[int], temperature: float) -> Tensor:
    wanted = torch.tensor(tokens, device=logits.device, dtype=torch.long).clamp(0, logits.shape[-1] - 1)
    return (logits.float() / temperature).log_softmax(-1).gather(1, wanted[:, None])[:, 0]


def _is_a_vocabulary(policy: Policy, logits: Any) -> bool:
    """Says whether these are logits. Unsloth returns hidden states under that name."""
    return getattr(logits, "ndim", 0) == 3 and logits.shape[-1] != getattr(policy.head, "in_features", None)


def score(policy: Policy, call: ModelCall, targets: Targets) -> Scored:
    """Runs the call, and returns the targets' log-probs. The head sees only their positions, to save memory."""
    rows, width = call.shape
    columns = [[column for row, column in targets if row == each] for each in range(rows)]
    most = max(1, *map(len, columns))
    picks = torch.tensor([[column - 1 for column in some] + [0] * (most - len(some)) for some in columns])
    lengths: list[int] = []
    dtypes: list[Dtype] = []

    def picked(states: Tensor) -> Tensor:
        lengths.append(states.shape[1])
        places = (picks + states.shape[1] - width).clamp(min=0).to(states.device)  # PEFT's virtual tokens come first
        return states.gather(1, places[..., None].expand(-1, -1, states.shape[-1]))

    def pick(_: Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        return (picked(args[0]), *args[1:]) if args and args[0].ndim == 3 and len(args[0]) == rows else None

    with policy.head.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype)):
        with policy.head.register_forward_pre_hook(pick):
            # A model or a hook may edit these in place, and the step's own call is yet to come.
            copies = {
                name: call.inputs[name].clone()
                for name in ("input_ids", "attention_mask")
                if torch.is_tensor(call.inputs.get(name))
            }
            output = call.module(**call.inputs | copies)
        logits = output if torch.is_tensor(output) else getattr(output, "logits", None)
        if not torch.is_tensor(logits):
            logits = getattr(output, "last_hidden_state", None) if isinstance(output, Mapping) else output[0]
        if getattr(logits, "ndim", 0) != 3:
            raise CannotCheck("the model returns neither logits nor hidden states")
        assert logits is not None
        is_at_the_head = not lengths and not _is_a_vocabulary(policy, logits)
        logits = logits if lengths else picked(logits)
        if is_at_the_head:
            weight = policy.head.weight
            logits = policy.head(logits.to(weight.dtype) if weight.is_floating_point() else logits)
    peft = getattr(policy.model, "active_peft_config", None)
    if lengths[0] != width and not getattr(peft, "is_prompt_learning", False):
        raise CannotCheck("the model changes the length of its rows")
    temperature = policy.head_temperature if is_at_the_head else policy.temperature
    logps = [
        _logps(logits[row, : len(some)], [targets[row, column] for column in some], temperature)
        for row, some in enumerate(columns)
    ]
    places = [(row, column) for row, some in enumerate(columns) for column in some]
    return Scored(places, torch.cat(logps), is_at_the_head, next(iter(dtypes), None))


def scores_in(policy: Policy, call: ModelCall, output: object, targets: Targets) -> Scores:
    """Reads the targets' log-probs from the trainer's own call, where that has returned them or their logits."""
    logits, fused = getattr(output, "logits", None), getattr(output, "log_probs", None)
    rows, width = call.shape
    if call.has_plain_log_probs and policy.fuses_the_temperature and torch.is_tensor(fused) and call.labels is not None:
        values, labels = fused.detach().float().tolist(), call.labels.tolist()
        return {(row, at): values[row][at - width] for (row, at), token in targets.items() if labels[row][at] == token}
    # PaliGemma's mask depends on whether labels are given, and the extra passes give none.
    may_differ = call.labels is not None and "token_type_ids" in call.inputs
    if may_differ or torch.is_tensor(call.logits_to_keep) or not torch.is_tensor(logits):
        return {}
    if not _is_a_vocabulary(policy, logits) or len(logits) != rows:
        return {}
    found: Scores = {}
    for each in range(rows):
        columns = [column for row, column in targets if row == each and width - column < logits.shape[1]]
        before = logits.detach()[each, [column - 1 - width for column in columns]]
        logps = _logps(before, [targets[each, column] for column in columns], policy.temperature)
        found |= {(each, column): logp for column, logp in zip(columns, logps.tolist(), strict=True)}
    return found
