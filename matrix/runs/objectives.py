"""Each trainer's loss for one step, written out for one unpadded sample at a time."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import trl

from vlfix._seams.upstream import Tensor

from . import rows
from .reference import Policy, Scored
from .rows import Completion
from .settings import Run
from .training import DPO_BETA, clip_range, longest_completion

_Item = TypeVar("_Item")


def _mean(values: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(values)).mean()


def _in_pieces(items: Sequence[_Item], size: int) -> list[Sequence[_Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _balancing_loss(samples: Sequence[Scored]) -> Tensor:
    """The Switch Transformer's, over all the tokens and layers of one micro-batch."""
    shares = torch.cat([sample.router_logits for sample in samples]).softmax(-1).float()
    chosen = torch.zeros_like(shares).scatter(1, shares.topk(samples[0].experts_per_token).indices, 1)
    return shares.shape[1] * (chosen.mean(0) * shares.mean(0)).sum()


def _clipped(run: Run, log_ratio: Tensor, advantage: Tensor | float) -> Tensor:
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_range(run), 1 + clip_range(run)) * advantage)


class Objective:
    def __init__(self, run: Run, policy: Policy, other: Policy) -> None:
        """`other` is the reference model, or the teacher."""
        self._run, self._policy, self._other = run, policy, other
        self._sampled: dict[Completion, Tensor] = {}
        self.drawn: dict[tuple[int, int], Tensor] = {}
        """What a rollout should give each completion's tokens, by step and completion."""

    def loss(self, step: int) -> Tensor:
        run, numbers = self._run, rows.rows_of_step(self._run, step)
        if run.is_online:
            loss, samples = self._online(step, [Completion(run, row, n) for row in numbers for n in range(run.group)])
        else:
            offline: Callable[[range], tuple[Tensor, list[Scored]]] = getattr(self, f"_{run.trainer.lower()}")
            loss, samples = offline(numbers)
        if run.balancing == "0":
            return loss
        size = rows.micro_batch_size(run) * (2 if run.trainer == "DPO" else 1)
        return loss + float(run.balancing) * _mean(list(map(_balancing_loss, _in_pieces(samples, size))))

    def _online(self, step: int, completions: list[Completion]) -> tuple[Tensor, list[Scored]]:
        samples = {each: self._policy.completing(each) for each in completions}
        # No checkpoint holds a rollout, so a resumed run samples again.
        if step % int(self._run.iterations) == 0 or self._run.steps == "resumed":
            self._sampled = {each: self._policy.sampling(each, sample) for each, sample in samples.items()}
            self.drawn |= {(step, each.number): sample.raw_logps for each, sample in samples.items()}
        return getattr(self, f"_{self._run.trainer.lower()}")(samples), list(samples.values())

    def _grpo(self, samples: dict[Completion, Scored]) -> Tensor:
        run, losses = self._run, []
        for each, sample in samples.items():
            group = [other.reward for other in samples if other.row == each.row]
            log_ratio = sample.logps - self._sampled[each]
            losses.append(_clipped(run, log_ratio, each.reward - sum(group) / len(group)))
            if run.beta != "0":
                gap = self._other.completing(each).logps - sample.logps
                weight = log_ratio.exp() if getattr(trl.GRPOConfig, "use_bias_correction_kl", False) else 1
                losses[-1] = losses[-1] + float(run.beta) * (gap.exp() - gap - 1) * weight
        if run.loss == "grpo":
            return _mean([loss.mean() for loss in losses])
        tokens = torch.cat(losses)
        return tokens.mean() if run.loss == "dapo" else tokens.sum() / (len(losses) * longest_completion(run))

    def _rloo(self, samples: dict[Completion, Scored]) -> Tensor:
        def reward(each: Completion) -> float:
            if self._run.beta == "0":
                return each.reward
            divergence = (self._sampled[each] - self._other.completing(each).logps).sum()
            return each.reward - float(self._run.beta) * float(divergence)

        rewards, losses = {each: reward(each) for each in samples}, []
        for each, sample in samples.items():
            others = [value for other, value in rewards.items() if other.row == each.row and other != each]
            log_ratio = (sample.logps - self._sampled[each]).sum()
            losses.append(_clipped(self._run, log_ratio, rewards[each] - sum(others) / len(others)))
        return _mean(losses)

    def _distillation(self, samples: dict[Completion, Scored]) -> Tensor:
        """The reverse KL divergence, which is its default."""
        pairs = [(own.distributions, self._other.completing(each).distributions) for each, own in samples.items()]
        return torch.cat([(student.exp() * (student - teacher)).sum(1) for student, teacher in pairs]).mean()

    def _sft(self, numbers: range) -> tuple[Tensor, list[Scored]]:
        samples = [self._policy.answering(row, row) for row in numbers]
        return -torch.cat([sample.logps for sample in samples]).mean(), samples

    def _log_ratio(self, row: int, answer: int) -> tuple[Tensor, Scored]:
        sample = self._policy.answering(row, answer)
        return sample.logps.sum() - self._other.answering(row, answer).logps.sum(), sample

    def _dpo(self, numbers: range) -> tuple[Tensor, list[Scored]]:
        pairs = [(self._log_ratio(row, row), self._log_ratio(row, row + 9)) for row in numbers]
        loss = -_mean([(DPO_BETA * (chosen[0] - rejected[0])).sigmoid().log() for chosen, rejected in pairs])
        return loss, [sample for pair in pairs for _, sample in pair]

    def _kto(self, numbers: range) -> tuple[Tensor, list[Scored]]:
        """The baseline comes from the ranks' micro-batches, in each of which the answers have moved on by one."""
        losses, samples = [], []
        for batches in _in_pieces(_in_pieces(numbers, rows.micro_batch_size(self._run)), self._run.rank_count):
            with torch.no_grad():
                unmatched = [self._log_ratio(row, own[at - 1])[0] for own in batches for at, row in enumerate(own)]
            for row in [row for own in batches for row in own]:
                log_ratio, sample = self._log_ratio(row, row)
                margin = DPO_BETA * (log_ratio - _mean(unmatched).clamp(min=0))
                losses.append(1 - (margin if rows.is_desirable(row) else -margin).sigmoid())
                samples.append(sample)
        return _mean(losses), samples
