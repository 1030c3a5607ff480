"""The verdict on a run: by its weights against the reference's, and by stock's bits wherever stock is right."""

import contextlib
import dataclasses
import functools
import io
import os
import tempfile
import time
from dataclasses import dataclass
from unittest import mock

import numpy
import torch

from vlfix._lab.case import TOLERANCE, as_distance
from vlfix._lab.ranks import Hang, in_a_process, on_two_ranks
from vlfix._lab.steps.alone import gradient_gap
from vlfix._lab.steps.cases import keep_only, keep_only_for_a_reference
from vlfix._lab.steps.rounding import MOST_TIMES_THE_ROUNDING, flat
from vlfix._lab.verdicts import BOASTS, CRASH, HANG, HARMED, REFUSED, RIGHT, STOPPED, WRONG
from vlfix._seams.upstream import Tensor

from . import models
from .objectives import Objective
from .reference import Policy
from .refusals import is_the_true_cause
from .settings import Run
from .training import Trained, momentum, rate, train

AS_ON_STOCK = "crashes as on stock"
PASSES = (RIGHT, REFUSED, AS_ON_STOCK)
FAILURES = (BOASTS, HARMED, STOPPED, CRASH, WRONG, HANG)
"""From the mildest to the worst."""


@dataclass(frozen=True)
class Verdict:
    kind: str
    detail: str = ""
    stock: str = ""
    """Stock's kind of verdict, where that was needed."""
    seconds: float = 0.0


@dataclass(frozen=True)
class Expected:
    start: dict[str, Tensor]
    moves: dict[str, Tensor]
    drawn: dict[tuple[int, int], Tensor]


@functools.lru_cache(4)
def expected(run: Run, is_rounded: bool = False) -> Expected:
    """Takes the run's steps of SGD on its objective."""
    keep_only_for_a_reference(run.family)
    try:
        policy = Policy(run, True, is_rounded)
        objective = Objective(run, policy, Policy(run, False, is_rounded))
        weights = {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}
        start = {name: weight.detach().clone() for name, weight in weights.items()}
        velocity = dict.fromkeys(weights, torch.zeros(()))
        for step in range(run.step_count):
            gradients = torch.autograd.grad(objective.loss(step), list(weights.values()), materialize_grads=True)
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
                velocity[name] = momentum(run) * velocity[name] + gradient
                weight.data = weight.data - rate(run) * velocity[name]
    finally:
        keep_only(())
    return Expected(start, {name: weight.detach() - start[name] for name, weight in weights.items()}, objective.drawn)


def _of_one_rank(run: Run, trained: Trained) -> Verdict:
    right = expected(run)
    if others := sorted(trained.weights.keys() ^ right.start.keys()):
        return Verdict(WRONG, f"it trains other weights, such as {others[0]}")
    moves = {name: torch.from_numpy(trained.weights[name]) - start for name, start in right.start.items()}
    if run.precision == "fp32":
        gap = gradient_gap(moves, right.moves)
        worst = max(moves, key=lambda name: as_distance((moves[name] - right.moves[name]).norm()))
        return Verdict(RIGHT if gap < TOLERANCE else WRONG, f"the weights are off by {gap:.2g}, most of all {worst}")
    found, rounded = (flat(own.values()) - flat(right.moves.values()) for own in (moves, expected(run, True).moves))
    times = as_distance(found.norm() / rounded.norm())
    kind = RIGHT if times < MOST_TIMES_THE_ROUNDING else WRONG
    return Verdict(kind, f"the weights are off by {times:.2f} times the rounding")


def _rollout_complaint(run: Run, ranks: list[Trained]) -> str | None:
    """The completions are steered, so the weights cannot show that they were drawn from another policy."""
    drawn = sorted(pair for trained in ranks for pair in trained.drawn.items())
    for key, right in expected(run).drawn.items() if run.precision == "fp32" else ():
        found = torch.tensor([logp for turn, logps in drawn if turn[:2] == key for logp in logps])
        if found.shape != right.shape:
            return f"in step {key[0]}, completion {key[1]} has {len(found)} of its {len(right)} tokens"
        if not (gap := float((found - right).abs().max())) < TOLERANCE:
            return f"in step {key[0]}, the rollout's log-probs of completion {key[1]} are off by {gap:.2g}"
    return None


def _train(run: Run, is_patched: bool, folder: str, _rank: int = 0) -> Trained:
    """Puts an error on one line, since only the last of a rank's traceback reaches this process."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            return train(run, is_patched, folder)
    except Exception as error:
        raise RuntimeError(" ".join(f"{type(error).__name__}: {error}".split())) from error


def _attempt(run: Run, is_patched: bool) -> list[Trained] | Verdict:
    """Returns each rank's result, or the verdict on a run that did not finish."""
    with tempfile.TemporaryDirectory() as folder:
        taking = functools.partial(_train, run, is_patched, folder)
        try:
            if run.rank_count == 1:
                return [in_a_process(taking)]
            return on_two_ranks(taking, seconds=600, patience=600, stops_at_rest=True)
        except Hang as error:
            return Verdict(HANG, str(error))
        except Exception as error:
            text = str(error).removeprefix("RuntimeError: ")
            if "vlfix: " not in text:
                return Verdict(CRASH, text)
            return Verdict(REFUSED if is_the_true_cause(run, text) else STOPPED, text.partition("vlfix: ")[2])


def _by_its_weights(run: Run, ranks: list[Trained] | Verdict) -> Verdict:
    if isinstance(ranks, Verdict):
        return ranks
    found = [_of_one_rank(run, trained) for trained in ranks]
    found += [Verdict(WRONG, complaint)] if (complaint := _rollout_complaint(run, ranks)) else []
    return next((verdict for verdict in found if verdict.kind != RIGHT), found[0])


def with_vlfix_alone(run: Run) -> Verdict:
    """Leaves stock's bits out. On a GPU, two equal runs may differ in theirs."""
    prepare(run)
    return _by_its_weights(run, _attempt(run, True))


def on_stock(run: Run) -> Verdict:
    prepare(run)
    return _by_its_weights(run, _attempt(run, False))


def _have_the_same_bits(one: Trained, other: Trained) -> bool:
    return all(numpy.array_equal(weight, other.weights[name]) for name, weight in one.weights.items())


def _hides_a_fault_in_its_rounding(run: Run, stock: Trained) -> bool:
    """Says whether stock, which is within the rounding of half precision, is wrong all the same."""
    # Rounded frequencies show only at positions far beyond these rows', and that fault's own probe has known values.
    return stock.has_rounded_frequencies or on_stock(dataclasses.replace(run, precision="fp32")).kind == WRONG


def _differs_only_by_the_kind_of_checkpointing(run: Run, stock: Trained) -> bool:
    """Stock drops the kind that the user chose, and docs/limits.md lists that this can move the last bits."""
    with mock.patch.dict(os.environ, VLFIX_SKIP="checkpointing-settings"):
        without = _attempt(run, True)
    return not isinstance(without, Verdict) and _have_the_same_bits(stock, without[0])


def _beside_stock(run: Run) -> Verdict:
    verdict = _by_its_weights(run, patched := _attempt(run, True))
    if verdict.kind == CRASH and run.release != "known" and on_stock(run).kind == CRASH:
        return Verdict(AS_ON_STOCK, verdict.detail, CRASH)  # its fix is lost, and nothing is silent
    if verdict.kind in FAILURES or (verdict.kind == RIGHT and run.speedups == "yes"):  # they change the order of sums
        return verdict
    of_stock = _by_its_weights(run, stock := _attempt(run, False))
    verdict = dataclasses.replace(verdict, stock=of_stock.kind)
    if of_stock.kind != RIGHT or isinstance(stock, Verdict):
        return verdict
    if isinstance(patched, Verdict):
        return Verdict(STOPPED, f"stock is right, and yet: {verdict.detail}", RIGHT)
    if _have_the_same_bits(stock[0], patched[0]):
        return Verdict(BOASTS, ", ".join(patched[0].credited), RIGHT) if patched[0].credited else verdict
    if run.precision != "fp32" and _hides_a_fault_in_its_rounding(run, stock[0]):
        return dataclasses.replace(verdict, stock=WRONG)
    if "checkpointing-settings" in patched[0].acted and _differs_only_by_the_kind_of_checkpointing(run, stock[0]):
        return verdict
    return Verdict(HARMED, f"these fixes acted: {', '.join(patched[0].acted)}", RIGHT)


def prepare(run: Run) -> None:
    """Builds what a run's processes share."""
    models.checkpoint(run, is_teacher=run.trainer == "Distillation")
    models.lora_config(run)


def judge(run: Run) -> Verdict:
    prepare(run)
    start = time.monotonic()
    return dataclasses.replace(_beside_stock(run), seconds=time.monotonic() - start)
