"""Which tokens a step trains on, and whether the model's loss is their cross-entropy. This makes no pass of its own."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from vlfix._lab.case import as_distance
from vlfix._seams.models import beneath_peft, class_of, is_built_in
from vlfix._seams.placeholders import placeholder_ids
from vlfix._seams.upstream import Module, Tensor
from vlfix._verify.policy import Policy
from vlfix._verify.precision import precision_of
from vlfix._verify.verdicts import FAILED, NOT_CHECKED, PASSED, WARNING, Check, at_most, worst

_IGNORED = -100
_TOKENS_AT_ONCE, _LONGEST_TEXT = 512, 300
_TOLERANCE, _IN_HALF_PRECISION = 2e-5, 2e-2
_NO_LABELS = "the batch has no labels"


def _are_tokens(labels: Any) -> bool:
    return torch.is_tensor(labels) and labels.ndim == 2 and not labels.is_floating_point()


def _moved_left(labels: Tensor, steps: int) -> Tensor:
    return torch.nn.functional.pad(labels[:, steps:], (0, steps), value=_IGNORED)


def _summed_loss(logits: Tensor, targets: Tensor) -> float:
    """Takes a few tokens at a time, since a copy of all the logits may not fit."""
    width, total = min(logits.shape[1], targets.shape[1]), 0.0  # an image's or a prompt's own logits come first
    logits, targets = logits.detach()[:, -width:], targets[:, -width:].to(logits.device)
    for places in (targets >= 0).nonzero().split(_TOKENS_AT_ONCE):
        rows, columns = places.unbind(1)
        total -= float(logits[rows, columns].float().log_softmax(-1).gather(1, targets[rows, columns, None]).sum())
    return total


def _summing(output: Any, labels: Tensor) -> Callable[[Tensor], float] | None:
    """Returns the function from each position's target to their summed loss, if the output allows for one."""
    logits, fused = getattr(output, "logits", None), getattr(output, "log_probs", None)
    if torch.is_tensor(logits) and logits.ndim == 3 and len(logits) == len(labels) and labels.max() < logits.shape[-1]:
        return functools.partial(_summed_loss, logits)
    # TRL's fused head gives no logits. The other checks compare its log-probs with those of a pass that does.
    if torch.is_tensor(fused) and fused.shape == labels[:, 1:].shape:
        return lambda targets: -float(fused.detach()[targets[:, :-1].to(fused.device) >= 0].float().sum())
    return None


class Labels:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._count: int | None = None
        """The tokens that this rank has trained on. It is None until a batch has labels."""
        self._text = ""
        self._found: list[Check] = []

    @property
    def has_failed(self) -> bool:
        return any(check.verdict == FAILED for check in self._found)

    @contextlib.contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        """Looks at the micro-batch's first call of the model. Only a collator's labels count, and not GRPO's own."""
        if not isinstance(batch, Mapping) or not _are_tokens(batch.get("labels")) or not self._predicts_tokens():
            yield
            return
        given, is_seen, depth = dict(batch), False, 0

        def enter(*_: object) -> None:
            nonlocal depth
            depth += 1  # the other checks make their passes from inside this call

        def leave(_: Module, __: object, *keywords_and_output: Any) -> None:
            nonlocal is_seen, depth
            depth -= 1
            if not depth and not is_seen and torch.is_grad_enabled() and keywords_and_output[-1] is not None:
                is_seen, (keywords, output) = True, keywords_and_output
                self.see(given | keywords, output, has_them="labels" in keywords)

        model = self._policy.wrapped
        with (
            model.register_forward_pre_hook(enter, prepend=True),
            model.register_forward_hook(leave, with_kwargs=True, always_call=True),
        ):
            yield
        if not is_seen:  # the trainer calls a part of the model, and takes a loss of its own
            self.see(given, None, has_them=False)

    def _predicts_tokens(self) -> bool:
        return self._policy.obstacle is None or self._policy.is_an_encoder_decoder

    def see(self, inputs: Mapping[str, Any], output: Any, has_them: bool) -> None:
        """`has_them` says that the model was given the labels, so that no code of the user's can have masked more."""
        labels: Any = inputs.get("labels")
        if not _are_tokens(labels) or not self._predicts_tokens():
            return
        with torch.no_grad():
            steps = self._steps_ahead(inputs)
            trained = labels.masked_fill(torch.arange(labels.shape[1], device=labels.device) < min(steps), _IGNORED)
            padding = self._padding(inputs) & (trained >= 0)
            loss, masks_padding = self._check_the_loss(inputs, output if has_them else None, steps, padding)
        self._count = (self._count or 0) + int((trained >= 0).sum())
        self._text = self._text or self._trained_text(trained[0].masked_fill(padding[0] & masks_padding, _IGNORED))
        self._found.append(loss)
        if padding.any() and not masks_padding:
            detail = f"{int(padding.sum())} tokens of padding have labels. Set those to -100."
            is_known = has_them and (loss.verdict == PASSED or "log_probs" in getattr(output, "keys", tuple)())
            self._found.append(Check("labels", FAILED if is_known else WARNING, detail=detail))
        placeholders = trained.new_tensor([*placeholder_ids(self._policy.core.config, self._policy.processor)])
        if count := int(torch.isin(trained, placeholders).sum()):
            self._found.append(Check("labels", WARNING, detail=f"{count} placeholders for media have labels."))

    def _steps_ahead(self, inputs: Mapping[str, Any]) -> tuple[int, ...]:
        """Returns how far each label may lie to the right of the logits that predict it."""
        is_an_encoder_decoder, labels = self._policy.is_an_encoder_decoder, inputs["labels"]
        ids = inputs.get("decoder_input_ids" if is_an_encoder_decoder else "input_ids")
        are_the_ids = getattr(ids, "shape", None) == labels.shape and bool(((ids == labels) | (labels < 0)).all())
        if is_an_encoder_decoder:
            return (1,) if are_the_ids else (0,)
        return (1,) if are_the_ids and self._policy.core.can_generate() else (1, 0)

    def _padding(self, inputs: Mapping[str, Any]) -> Tensor:
        labels, pad = inputs["labels"], self._policy.special_id("pad")
        mask: Any = inputs.get("decoder_attention_mask" if self._policy.is_an_encoder_decoder else "attention_mask")
        if getattr(mask, "shape", None) == labels.shape:
            is_padding = mask.to(labels.device) == 0
        else:
            is_padding = ((labels == pad) | (labels < 0)).flip(1).cumprod(1).flip(1).bool() & (labels == pad)
        # The first one after a row's last token may stand for its end.
        follows_a_token = torch.nn.functional.pad(~is_padding[:, :-1], (1, 0))
        return is_padding & ~(follows_a_token & (labels == self._policy.special_id("eos")))

    def _trained_text(self, labels: Tensor) -> str:
        runs = [list(run) for is_trained, run in itertools.groupby(labels.tolist(), (-1).__lt__) if is_trained]
        decode = getattr(self._policy.tokenizer, "decode", str)
        text = " ... ".join(repr(decode(run)) if decode is not str else str(run) for run in runs) or "nothing"
        return f"The first row trains {text[:_LONGEST_TEXT]}{' ...' if len(text) > _LONGEST_TEXT else ''}"

    def _check_the_loss(
        self, inputs: Mapping[str, Any], output: Any, steps: tuple[int, ...], padding: Tensor
    ) -> tuple[Check, bool]:
        """Returns the check, and whether the model leaves the padding out by itself."""
        loss, labels = getattr(output, "loss", None), inputs["labels"]
        if not torch.is_tensor(loss) or loss.ndim or (summed := _summing(output, labels)) is None:
            return Check("loss", NOT_CHECKED, detail="the model does not return a loss with its labels' logits"), False
        if not (labels[:, min(steps) :] >= 0).any():
            return Check("loss", NOT_CHECKED, detail="no token has a label"), False
        terms = [value for name, value in output.items() if name.endswith("_loss") and torch.is_tensor(value)]
        balancing = getattr(self._policy.core.config.get_text_config(), "router_aux_loss_coef", 0.0)
        balancing = balancing if inputs.get("router_aux_loss_coef") is None else inputs["router_aux_loss_coef"]
        found = [float(loss), *(float(loss) - balancing * float(term.sum()) for term in terms)]

        def gap(targets: Tensor) -> float:
            total, counts = summed(targets), [int((targets >= 0).sum()), inputs.get("num_items_in_batch")]
            rights = [total / float(count) for count in counts if count is not None and float(count)]
            return min(
                (as_distance(abs(loss_found - right) / max(right, 1e-2)) for loss_found in found for right in rights),
                default=1.0,
            )

        precision = precision_of(self._policy.model, self._policy.mixed_precision)
        tolerance = _TOLERANCE if precision == torch.float32 else _IN_HALF_PRECISION
        given = inputs.get("shift_labels")
        figure = min(gap(_moved_left(labels, step) if given is None else given) for step in steps)
        unpadded = labels.masked_fill(padding, _IGNORED)
        without_padding = min(gap(_moved_left(unpadded, step)) for step in steps) if padding.any() else figure
        if min(figure, without_padding) <= tolerance:
            return at_most("loss", min(figure, without_padding), tolerance), without_padding < figure
        if any(gap(_moved_left(labels, step)) <= tolerance for step in {0, 1, 2}.difference(steps)):
            return Check(
                "loss", FAILED, figure, tolerance, "It pairs each label with another position's logits."
            ), False
        is_meant = terms or self._has_a_loss_of_its_own()
        return Check("loss", WARNING if is_meant else FAILED, figure, tolerance), False

    def _has_a_loss_of_its_own(self) -> bool:
        core = self._policy.core
        owner = next(cls for cls in class_of(core).__mro__ if "forward" in vars(cls))
        return not is_built_in(owner) or "_loss_function" in vars(core) or core is not beneath_peft(self._policy.model)

    def end_the_step(self, of_each_rank: Callable[[int | None], list[int | None]]) -> None:
        counts = of_each_rank(self._count)
        if None not in counts and not any(counts):
            self._found.append(Check("labels", FAILED, detail="Every label of the step is -100, so it learns nothing."))

    def checks(self) -> list[Check]:
        if self._count is None:
            return [Check(name, NOT_CHECKED, detail=_NO_LABELS) for name in ("labels", "loss")]
        found = [Check("labels", PASSED), *self._found]
        labels, loss = (worst([check for check in found if check.name == name]) for name in ("labels", "loss"))
        return [Check("labels", labels.verdict, detail=f"{labels.detail} {self._text}".strip()), loss]
