"""The checks of one call. On ranks in lockstep every forward is a collective, so each makes the same number of them."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from vlfix._seams.trainers.specs import DISTILLATION, find_spec
from vlfix._seams.trainers.tickets import are_tickets
from vlfix._seams.upstream import Tensor
from vlfix._verify import own_sample
from vlfix._verify.attention import eager_attention, kernels_in_use
from vlfix._verify.calls import ModelCall, Scores, Targets, media_in, score, with_other_pixels
from vlfix._verify.gradients import cut_off, distance, is_checkpointed, named, sampled_gradients, without_checkpointing
from vlfix._verify.online import Online
from vlfix._verify.passes import ExtraPasses
from vlfix._verify.precision import LOGP_TOLERANCE, precision_of
from vlfix._verify.rollout import MatchedTurn, Rollouts, Turn
from vlfix._verify.rows import opening_of
from vlfix._verify.spans import Span, hides_an_image
from vlfix._verify.verdicts import FAILED, NOT_CHECKED, PASSED, WARNING, CannotCheck, Check, at_most

_LEAST_IMAGE_EFFECT = 1e-5
_GRADIENT_TOKENS = 8
Gradient = dict[str, Tensor]


@dataclass
class Checks:
    passes: ExtraPasses
    rollouts: Rollouts
    online: Online | None = None
    has_media_in_every_row: bool = False

    def __post_init__(self) -> None:
        self.policy, self.call = self.passes.policy, self.passes.call
        self._singles: dict[int, tuple[ModelCall, Span, Targets, Scores]] = {}

    def run(self, name: str) -> Check:
        try:
            with torch.no_grad():
                return getattr(self, name)()
        except CannotCheck as reason:
            return Check(name, NOT_CHECKED, detail=str(reason))
        except Exception as error:
            if self.policy.is_in_lockstep:  # the other ranks are inside a collective: going on would hang them
                raise
            text = " ".join(str(error).split())
            is_memory = isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text
            detail = "too little memory" if is_memory else f"{type(error).__name__}: {text[:200]}"
            return Check(name, NOT_CHECKED, detail=detail)

    def against(
        self, turns: Sequence[Turn], has_the_prompt: bool = True, only_shortfalls: bool = False
    ) -> float | None:
        """Returns the mean difference between the batch's log-probs and those of its worst turn, if it holds any."""
        scores, is_at_the_head = self.passes.scores, self.passes.batch.is_at_the_head

        def gap(span: Span, match: MatchedTurn) -> float:
            logps = (is_at_the_head and match.turn.head_logps) or match.turn.logps
            pairs = [
                (logps[step], scores[at])
                for column, step in match.steps.items()
                if (at := (span.row, column)) in scores
            ]
            if not match.turn.head_logps:  # a trainer's batch marks the tokens that it has no log-prob for
                pairs = [pair for pair in pairs if not math.isnan(pair[0])]
            return self.passes.mean(min(a - b, 0) if only_shortfalls else a - b for a, b in pairs)

        gaps = [
            min(gap(span, match) for match in equals)
            for span, _ in self.passes.chosen
            for equals in self.passes.matches(span, turns)
            if equals[0].has_the_prompt == has_the_prompt
        ]
        return max(gaps, default=None)

    @functools.cached_property
    def misplaced_types(self) -> str:
        """Says which token types lie beside their image, if that changes the result. Some models never read them."""
        passes, scores = self.passes, self.passes.scores
        if not any(self.policy.of_each_rank(bool(passes.misplaced))):
            return ""
        noise, effect = (
            max((abs(logp - scores[at]) for at, logp in passes.with_token_types(are_fixed).items()), default=0.0)
            for are_fixed in (False, True)
        )
        matters = passes.misplaced and effect > _LEAST_IMAGE_EFFECT + 4 * noise
        return f"The loss's `{passes.misplaced[0]}` lie beside the image's tokens." if matters else ""

    def rollout(self) -> Check:
        passes, online, turns = self.passes, self.online, self.rollouts.turns
        by_vllm = online.turns_with("sampling_per_token_logps") if online and not self.rollouts.calls else []
        if online and online.other_prompts:
            ours, theirs = online.other_prompts[0]
            changed = f"The loss scores {ours} prompt tokens, and vLLM had {theirs}."
        else:
            changed = ""
        if not any(self.policy.of_each_rank(bool(self.rollouts.calls or by_vllm or changed))):
            raise CannotCheck("this step samples neither with generate() nor from vLLM with its log-probs")
        noise, types = passes.dropout_noise, self.misplaced_types
        figure = self.against(turns)
        tolerance = passes.allowance(figure or 0, passes.tolerance + 4 * noise)
        if types or changed:
            return Check("rollout", FAILED, detail=types or changed)
        if online and by_vllm:
            return self._rollout_by_vllm(online, by_vllm)
        if figure is not None:
            tolerance = max(tolerance, 2 * passes.rounding()) if figure > tolerance else tolerance
            return at_most("rollout", figure, tolerance, "dropout widens the tolerance" if noise else "")
        if (figure := self.against(turns, has_the_prompt=False)) is not None:
            detail = "The loss scores them after another prompt than `generate` had."
            return at_most("rollout", figure, tolerance, detail if figure > tolerance else "", otherwise=WARNING)
        raise CannotCheck("the loss attends to no token that generate() drew")

    def _rollout_by_vllm(self, online: Online, turns: list[Turn]) -> Check:
        # vLLM reports log-probs after its filters, so only those that fall short of the loss's are evidence.
        if online.may_lower_a_token():
            raise CannotCheck("vLLM's log-probs include a penalty or a bias")
        if self.passes.batch.is_at_the_head:
            raise CannotCheck("this loss takes hidden states, and vLLM reports no log-probs from those")
        if (figure := self.against(turns, only_shortfalls=True)) is None:
            raise CannotCheck("every completion is masked out")
        of_the_engine = LOGP_TOLERANCE[online.engine_dtype()] / min(self.policy.temperature, 1)
        return at_most("rollout", figure, max(self.passes.tolerance, of_the_engine))

    def _scored_alone(self, place: int = 0) -> tuple[ModelCall, Span, Targets, Scores]:
        if place not in self._singles:
            single, span, targets = self.passes.single(place)
            self._singles[place] = single, span, targets, self.passes.alone(single, span, targets)
        return self._singles[place]

    def _own_sample(self) -> tuple[float, int]:
        """Returns the gap to the sample as its processor encodes it, and how many more pads the trainer attends to."""

        def make() -> tuple[ModelCall, Span, Targets, int]:
            online, chosen = self.online, self.passes.chosen
            turns = online.by_vllm or self.rollouts.turns if online and self.rollouts.calls <= 1 else []
            if not online or not chosen or len(online.samples) > len(turns) or self.call.has_embeddings:
                raise CannotCheck
            span, targets = chosen[0]
            (match,), *_ = self.passes.matches(span, turns)  # with equal rows, it is not known which sample this is
            return own_sample.call_for(online.trainer, online.samples[match.turn.row], self.call, span, match, targets)

        single, span, targets, pads = self.passes.agreed(make, lambda made: made[0])
        return self.passes.gap(self.passes.alone(single, span, targets)), pads

    def _with_the_models_positions(self) -> float:
        """Returns the gap when the model works the positions out, where the caller has given others."""
        single, span, targets, _ = self._scored_alone()
        # A hook may take away the ids that the model would need for that, as ms-swift's does.
        models = single.module, *self.policy.round_the_decoder
        homes = [str(getattr(hook, "__module__", "")) for each in models for hook in each._forward_pre_hooks.values()]
        is_as_given = all(home.startswith(("vlfix.", "torch.")) for home in homes) and not single.has_embeddings
        if "position_ids" in single.inputs and is_as_given and not self.policy.is_in_lockstep:
            with contextlib.suppress(Exception):  # it may need inputs for that which the caller had no use for
                return self.passes.gap(self.passes.alone(single.with_inputs(position_ids=None), span, targets))
        return 0.0

    def alone(self) -> Check:
        passes, gaps, complaint, own_positions = self.passes, [], self.misplaced_types, 0.0
        detail = "with the trainer's own inputs" if self.rollouts.calls else ""
        with contextlib.suppress(CannotCheck):
            gap, pads = self._own_sample()
            gaps, detail = [gap], ""
            complaint = f"Its prompt has {pads} pad tokens that are not masked." if pads else complaint
        try:
            single, span, _, scores = self._scored_alone()
            own_positions = self._with_the_models_positions()
            if single.shape != self.call.shape or ("position_ids" in self.call.inputs.keys() - single.inputs.keys()):
                gaps.append(passes.gap(scores))
                complaint = span.complaint if span.complaint and gaps[-1] > LOGP_TOLERANCE[torch.float32] else complaint
            # What is taken from the first row, or leaks from it, does not show in that row.
            if span is passes.spans[0] and len(passes.chosen) > 1 and not self.policy.is_in_lockstep:
                with contextlib.suppress(CannotCheck):
                    gaps.append(passes.gap(self._scored_alone(1)[3]))
            obstacle = "the micro-batch is one unpadded sample"
        except CannotCheck as reason:
            obstacle = str(reason)
        except Exception:
            if not gaps or self.policy.is_in_lockstep:
                raise
        figure = max(gaps, default=0.0)
        tolerance = passes.allowance(max(figure, own_positions), passes.tolerance)
        if complaint and not (complaint is self.misplaced_types and self.rollouts.calls):  # `rollout` has said that
            return Check("alone", FAILED, detail=complaint)
        if figure <= tolerance < own_positions:
            return Check("alone", WARNING, own_positions, tolerance, "Its `position_ids` are not the model's own.")
        if not gaps:
            raise CannotCheck(obstacle)
        return at_most("alone", figure, tolerance, detail)

    def _image_effects(self, other: Scores) -> list[float]:
        """Returns the largest change in each sample that has a placeholder before a scored token."""
        effects, placeholders = [], self.policy.placeholders
        for span, targets in self.passes.chosen:
            marked = [column for column, token in zip(span.columns, span.tokens, strict=True) if token in placeholders]
            if after := [at for at in targets if marked and at[1] > marked[0]]:
                effects.append(max(abs(other[at] - self.passes.scores[at]) for at in after))
        return effects

    def image(self) -> Check:
        passes, has_media = self.passes, bool(media_in(self.call.inputs))
        if any(self.policy.of_each_rank(has_media)):
            scores, other = (
                passes.scores,
                passes.run(with_other_pixels(self.call, self.policy), passes.targets).scores(),
            )
        if not has_media:
            raise CannotCheck("the model is given embeddings" if self.call.has_embeddings else "the batch has no image")
        if any(passes.clashes):
            return Check("image", FAILED, detail="The tower gives different patches of an image the same position.")
        if self.has_media_in_every_row and hides_an_image(self.policy, self.call):  # a dummy image is masked on purpose
            return Check("image", FAILED, detail="The attention mask hides all of a row's placeholders.")
        effects = self._image_effects(other)
        effect = min(effects, default=max((abs(other[at] - scores[at]) for at in other), default=0.0))
        if effect > _LEAST_IMAGE_EFFECT:
            return Check("image", PASSED, effect, _LEAST_IMAGE_EFFECT)
        if not effects and (
            not other
            or not self.has_media_in_every_row
            or any(span.count(self.policy.placeholders) for span in passes.spans)
        ):
            raise CannotCheck("no scored token follows a placeholder, so the batch's images may be dummies")
        if zeroed := self._weights_that_start_at_zero():
            return Check(
                "image", WARNING, effect, _LEAST_IMAGE_EFFECT, f"{zeroed[0]} is all zeros, and will be trained."
            )
        return Check(
            "image", FAILED, effect, _LEAST_IMAGE_EFFECT, "" if effects else "The prompts have no placeholder."
        )

    def _weights_that_start_at_zero(self) -> list[str]:
        """Returns the trainable projections and gates that are zero, as new ones may be on purpose."""
        return [
            name
            for name, weight in self.policy.model.named_parameters()
            if weight.requires_grad and "lora" not in name and (weight.ndim > 1 or name.endswith("gate"))
            if type(weight.data) is torch.Tensor and weight.numel() and not weight.any()
        ]

    def attention(self) -> Check:
        passes = self.passes
        try:
            single, span, targets, found = self._scored_alone()
            with eager_attention(self.policy.core):
                right = passes.alone(single, span, targets)
        except CannotCheck:
            found = passes.scores
            with eager_attention(self.policy.core):
                right = passes.run(self.call, passes.targets).scores()
        figure = passes.gap(found, right)
        tolerance = passes.allowance(figure, passes.tolerance)
        if not found:
            raise CannotCheck(passes.obstacle)
        return at_most("attention", figure, tolerance, ", ".join(kernels_in_use(self.policy.core)))

    def batch_logps(self) -> Tensor:
        return self.passes.run(self.call, self.passes.targets).logps

    def _opening(self) -> tuple[ModelCall, Targets]:
        """Returns the call for one sample up to a few tokens after its images, and those tokens."""
        try:
            single, span, targets = self.passes.single()
        except CannotCheck:
            if not self.passes.targets:
                raise
            return self.call, self.passes.targets
        start = 1 + max([0, *(at for at, token in enumerate(span.tokens) if token in self.policy.placeholders)])
        if (
            are_tickets(single.inputs.get("pixel_values"))
            or (start == 1 and media_in(single.inputs))
            or single.has_embeddings
        ):
            start = span.columns.index(min(targets)[1])  # these need their whole prompt
        end = min(start + _GRADIENT_TOKENS, len(span.tokens))
        return opening_of(single, end), {(0, at): span.tokens[at] for at in range(min(start, end - 1), end)}

    def _with_and_without_checkpointing(self, call: ModelCall, targets: Targets) -> tuple[Gradient, Gradient]:
        found = self._gradients(call, targets, with_noise=True)
        if not is_checkpointed(self.policy.model):
            return found, found
        with without_checkpointing(self.policy.model, self.policy.devices[0]):
            return found, self._gradients(call, targets, with_noise=True)

    def gradients(self) -> Check:
        if self.policy.is_sharded:
            raise CannotCheck("with sharded weights it needs a step's own backward pass")
        model, tolerance, opening = self.policy.model, self.passes.gradient_tolerance, self._opening()
        replays = is_checkpointed(model)
        with self.passes.by_itself():
            found, right = self._with_and_without_checkpointing(*opening)
            if distance(found, right) > tolerance and self.passes.precision != torch.float32:
                # sdpa picks its kernel by whether a bias needs a gradient, and a reentrant first pass needs none.
                with contextlib.suppress(torch.cuda.OutOfMemoryError), sdpa_kernel(SDPBackend.MATH):
                    found, right = self._with_and_without_checkpointing(*opening)
            missing = [name for name in right if name not in found][::-1]
            missing += cut_off(model, {*found, *right}, lambda: self.passes.run(*opening).logps)
        figure = distance(found, right)
        if missing:
            return Check("gradients", FAILED, figure, tolerance, named(missing))
        if not all(values.isfinite().all() for values in right.values()):
            if self.passes.precision == torch.float16:
                raise CannotCheck("the unscaled gradients overflow")
            return Check("gradients", FAILED, detail="They are not finite.")
        return at_most("gradients", figure, tolerance, "" if replays else "checkpointing is off")

    def tolerance_of_the_real_pass(self) -> float | None:
        """Returns how far the step's own pass may be from the extra one. It is None if that could not be made."""
        try:
            with torch.no_grad():
                return self.passes.tolerance + 4 * self.passes.dropout_noise
        except Exception as error:
            if self.policy.is_in_lockstep and not isinstance(error, CannotCheck):
                raise
            return None

    def _gradients(self, call: ModelCall, targets: Targets, with_noise: bool = False) -> Gradient:
        # The random state moves on from the forward to the backward pass, as it does in a step.
        with self.passes.without_a_trace(with_noise):
            return sampled_gradients(self.policy.model, lambda: score(self.policy, call, targets).logps)

    def shared(self) -> Check:
        passes, scores = self.passes, self.passes.scores
        with passes.with_the_speed_ups():
            figure = passes.gap(passes.run(self.call, passes.targets_in_the_loss).scores(), scores)
        if not passes.shared or not passes.targets:
            raise CannotCheck("nothing in the micro-batch is shared")
        if not self.policy.is_sharded:
            right = self._gradients(self.call, passes.targets_in_the_loss)
            with passes.with_the_speed_ups():
                found = self._gradients(self.call, passes.targets_in_the_loss)
            # The sums change their order, which checkpointing's do not.
            if (gap := distance(found, right)) > (tolerance := 4 * passes.gradient_tolerance):
                return Check("shared", FAILED, gap, tolerance, "The gradients differ.")
        return at_most("shared", figure, passes.tolerance, ", ".join(sorted(passes.shared)))

    def reference(self) -> Check:
        trainer = self.online.trainer if self.online else None
        turns = self.online.turns_with("ref_per_token_logps") if self.online else []
        if trainer is None or not any(self.policy.of_each_rank(bool(turns))):
            has_one = getattr(trainer, "beta", 0) and find_spec(trainer) is not DISTILLATION  # another kind of beta
            raise CannotCheck("the batch holds no reference log-probs" if has_one else "there is no reference model")
        if trainer.state.global_step:
            raise CannotCheck("the run is resumed")
        reference = precision_of(getattr(trainer, "ref_model", None) or self.policy.model, self.policy.mixed_precision)
        tolerance = max(self.passes.tolerance, LOGP_TOLERANCE[reference] / min(self.policy.temperature, 1))
        tolerance += 4 * self.passes.dropout_noise
        if (figure := self.against(turns)) is None:
            raise CannotCheck("every completion is masked out")
        return at_most("reference", figure, tolerance, otherwise=WARNING)
