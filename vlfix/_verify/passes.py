"""The extra passes over one call of the loss. Each starts from the same random state, and leaves no trace."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from vlfix._engine.activity import uncounted
from vlfix._lab.case import as_distance
from vlfix._seams import sharing
from vlfix._seams.hooks import overridden
from vlfix._seams.models import submodules, token_id
from vlfix._seams.trainers.tickets import are_tickets, stubs_of
from vlfix._seams.zero import forget_the_order_of_modules
from vlfix._verify.attention import eager_attention
from vlfix._verify.calls import ModelCall, Scored, Scores, Targets, media_in, score
from vlfix._verify.evidence import watching_patch_positions, watching_token_types
from vlfix._verify.policy import Policy
from vlfix._verify.precision import GRADIENT_TOLERANCE, LOGP_TOLERANCE, precision_of
from vlfix._verify.rollout import MatchedTurn, Turn, turns_in
from vlfix._verify.rows import sample_alone
from vlfix._verify.spans import MOST_TARGETS, Span, spans_of, spread, targets_of
from vlfix._verify.state import (
    has_noise,
    same_bookkeeping,
    same_randomness,
    steady,
    without_collecting_hooks,
)
from vlfix._verify.verdicts import CannotCheck

_Made = TypeVar("_Made")
_MOST_SPANS_IN_A_ROW = 4
_FEWEST_IN_HALF_PRECISION = 4


@dataclass
class ExtraPasses:
    policy: Policy
    call: ModelCall
    turns: Sequence[Turn] = ()
    fillers: set[int] = field(default_factory=set)
    """The ids that pad a turn."""
    misplaced: list[str] = field(default_factory=list)
    clashes: list[int] = field(default_factory=list)
    shared: set[str] = field(default_factory=set)
    _shares: bool = False

    @functools.cached_property
    def spans(self) -> list[Span]:
        return self._spans_and_obstacle[0]

    @property
    def obstacle(self) -> str:
        return self._spans_and_obstacle[1] or "no sample has a token to score"

    @functools.cached_property
    def _spans_and_obstacle(self) -> tuple[list[Span], str]:
        try:
            return spans_of(self.policy, self.call), ""
        except CannotCheck as reason:  # this rank must still make the passes that the others make
            return [], str(reason)

    def matches(self, span: Span, turns: Sequence[Turn] | None = None) -> list[list[MatchedTurn]]:
        pads = self.fillers | {each for each in [self.policy.special_id("pad")] if each is not None}
        return turns_in(span, self.turns if turns is None else turns, pads)

    @functools.cached_property
    def chosen(self) -> list[tuple[Span, Targets]]:
        """The samples to score, the most telling first: most faults need an image, and many need padding or a pack."""

        def targets(span: Span) -> Targets:
            turns, tokens = self.matches(span), dict(zip(span.columns, span.tokens, strict=True))
            drawn = [column for turn in turns for column in spread(list(turn[0].steps), MOST_TARGETS // len(turns))]
            found = {(span.row, column): tokens[column] for column in drawn} or targets_of(self.policy, self.call, span)
            # With the speed-ups, the step's own pass gives log-probs only for the completions.
            scope = sharing.current()
            first = self.call.shape[1] - scope.completion_length if scope and scope.completion_length else 0
            return {place: token for place, token in found.items() if place[1] >= first}

        def how_telling(span: Span) -> tuple[object, ...]:
            padding = span.columns[0], self.call.shape[1] - len(span.columns)
            return bool(span.complaint), bool(span.count(self.policy.placeholders)), padding, span.row

        ranked = sorted((span for span in self.spans if len(span.columns) > 1), key=how_telling, reverse=True)
        rows = [span.row for span in ranked]
        kept = [span for place, span in enumerate(ranked) if rows[:place].count(span.row) < _MOST_SPANS_IN_A_ROW]
        return [(span, found) for span in kept if (found := targets(span))]

    @functools.cached_property
    def targets(self) -> Targets:
        return {place: token for _, targets in self.chosen for place, token in targets.items()}

    @functools.cached_property
    def targets_in_the_loss(self) -> Targets:
        """Leaves out the blank rows that only keep the ranks in step. The speed-ups do not score those."""
        pixels = self.call.inputs.get("pixel_values")
        stubs = stubs_of(self.call.inputs["pixel_values"]) if are_tickets(pixels) else []
        blank = {row for row, stub in enumerate(stubs) if stub.is_blank}
        return {place: token for place, token in self.targets.items() if place[0] not in blank}

    @contextlib.contextmanager
    def without_a_trace(self, with_noise: bool) -> Iterator[None]:
        model = self.policy.model
        with same_randomness(*self.policy.devices), same_bookkeeping(model), steady(model, with_noise), uncounted():
            try:
                with without_collecting_hooks(model), sharing.within(is_off=not self._shares):
                    yield
            finally:
                torch.clear_autocast_cache()  # it would hand the next pass weights that were cast without gradients
                # Else ZeRO-3 would prefetch the head for a fused loss, and then not keep it for the backward pass.
                forget_the_order_of_modules(self.policy.wrapped)

    @contextlib.contextmanager
    def with_the_speed_ups(self) -> Iterator[None]:
        """Other passes are made without them, since they score only the batch and the tokens that the loss has."""
        self._shares = True
        try:
            with sharing.within(is_a_replay=True, shared=self.shared):
                yield
        finally:
            self._shares = False

    def run(self, call: ModelCall, targets: Targets, with_noise: bool = False, is_redrawn: bool = False) -> Scored:
        with self.without_a_trace(with_noise):
            for device in {torch.device("cpu"), *self.policy.devices} if is_redrawn else ():
                torch.rand(1, device=device)
            return score(self.policy, call, targets)

    @contextlib.contextmanager
    def by_itself(self) -> Iterator[None]:
        """Keeps the offsets that an earlier batch has left from a sample that runs alone."""
        with contextlib.ExitStack() as stack:
            for module in submodules(self.policy.core):
                if "rope_deltas" in vars(module):
                    stack.enter_context(overridden(module, rope_deltas=None))
            yield

    def alone(self, single: ModelCall, span: Span, targets: Targets) -> Scores:
        """Scores a sample's call, and returns the log-probs at their places in the batch."""
        columns = {column: place for place, column in enumerate(span.columns)}
        with self.by_itself():
            found = self.run(single, {(0, columns[column]): token for (_, column), token in targets.items()}).scores()
        return {(span.row, span.columns[place]): logp for (_, place), logp in found.items()}

    def with_token_types(self, are_fixed: bool) -> Scores:
        with watching_token_types(
            self.policy.model, token_id(self.policy.core.config, "image"), self.misplaced, are_fixed
        ):
            return self.run(self.call, self.targets).scores()

    @functools.cached_property
    def _batch(self) -> Scored | Exception:
        model, image_id = self.policy.model, token_id(self.policy.core.config, "image")
        with watching_patch_positions(model, self.clashes):
            try:
                with watching_token_types(model, image_id, self.misplaced, False):
                    return self.run(self.call, self.targets)
            except Exception as error:  # kept, so that the next check does not try again
                return error

    @property
    def batch(self) -> Scored:
        if isinstance(self._batch, Exception):
            raise self._batch
        return self._batch

    @functools.cached_property
    def scores(self) -> Scores:
        return self.batch.scores()

    def agreed(self, make: Callable[[], _Made], call_of: Callable[[_Made], ModelCall]) -> _Made:
        """Returns what `make` gives, if the ranks in lockstep all have such a call, with the same kinds of media."""
        try:
            made = make()
            inputs = call_of(made).inputs
            has_tickets = are_tickets(inputs.get("pixel_values"))
            kinds = stubs_of(inputs["pixel_values"])[0].sample.kinds if has_tickets else media_in(inputs)
            of_this_rank: object = sorted(kinds)
        except Exception as error:
            of_this_rank = error
        found = self.policy.of_each_rank(None if isinstance(of_this_rank, Exception) else of_this_rank)
        if isinstance(of_this_rank, Exception):
            raise (
                of_this_rank
                if isinstance(of_this_rank, CannotCheck)
                else CannotCheck(f"no sample can be taken out ({of_this_rank})")
            )
        if any(other != of_this_rank for other in found):
            raise CannotCheck("the ranks' samples have different kinds of media, and must run together")
        return made

    def single(self, place: int = 0) -> tuple[ModelCall, Span, Targets]:
        def make() -> tuple[ModelCall, Span, Targets]:
            if place >= len(self.chosen):
                raise CannotCheck(self.obstacle)
            span, targets = self.chosen[place]
            return sample_alone(self.policy, self.call, self.spans, span), span, targets

        return self.agreed(make, lambda made: made[0])

    @functools.cached_property
    def precision(self) -> torch.dtype:
        return precision_of(self.policy.model, self.policy.mixed_precision, self.batch.dtype)

    @property
    def tolerance(self) -> float:
        return LOGP_TOLERANCE[self.precision] / min(self.policy.temperature, 1)

    @property
    def gradient_tolerance(self) -> float:
        return GRADIENT_TOLERANCE[self.precision]

    @functools.cached_property
    def _may_tip_a_router(self) -> bool:
        """Rounding may send a token to another expert, whose output is no small error."""
        return self.precision != torch.float32 and any("experts" in m._modules for m in submodules(self.policy.core))

    def mean(self, gaps: Iterable[float]) -> float:
        """Returns the mean. In half precision one token may be far off by chance, so a few count as several."""
        sizes = sorted(as_distance(abs(gap)) for gap in gaps)
        if self._may_tip_a_router and len(sizes) > 1 and math.isfinite(sizes[-1]):
            sizes.pop()
        return sum(sizes) / max(len(sizes), 1 if self.precision == torch.float32 else _FEWEST_IN_HALF_PRECISION)

    def gap(self, found: Scores, right: Scores | None = None) -> float:
        """Returns the mean difference in the worst sample. The batch's own log-probs are the default reference."""
        right = self.scores if right is None else right
        # A model may rule a token out with minus infinity, on both sides.
        gaps = {
            at: 0.0 if logp == right[at] == -math.inf else logp - right[at] for at, logp in found.items() if at in right
        }
        return max((self.mean(gaps[at] for at in targets if at in gaps) for _, targets in self.chosen), default=0.0)

    @functools.cached_property
    def dropout_noise(self) -> float:
        if not has_noise(self.policy.model):
            return 0.0
        return self.gap(self.run(self.call, self.targets, with_noise=True).scores())

    @functools.cached_property
    def _unknown_noise(self) -> float:
        return self.gap(self.run(self.call, self.targets, is_redrawn=True).scores())

    def rounding(self) -> float:
        """Returns how far autocast moves the batch. That is far where it tips a choice, as of an image's codes."""
        model = self.policy.model
        if "_original_forward" not in vars(model) or self.policy.is_in_lockstep:  # accelerate keeps it there
            return 0.0
        without_autocast = overridden(model, forward=model._original_forward)
        # A model that cannot run in this way keeps the fixed tolerance. The flash kernels take no fp32.
        with contextlib.suppress(Exception), without_autocast, eager_attention(self.policy.core):
            with torch.autocast(self.policy.devices[0].type, enabled=False):
                gap = self.gap(self.run(self.call, self.targets).scores())
            return gap if math.isfinite(gap) else 0.0
        return 0.0

    def allowance(self, figure: float, tolerance: float) -> float:
        """Returns the tolerance. Before a figure fails, it is widened by whatever else is random in this model."""
        is_over = any(self.policy.of_each_rank(not figure <= tolerance))
        return tolerance + 4 * self._unknown_noise if is_over and math.isfinite(self._unknown_noise) else tolerance
