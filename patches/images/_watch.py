"""Stops any trainer's run if a step's rows hold media, or its ids hold placeholders, and no tower ran for its loss.

It knows no trainer. Hooks on the model say what that was shown, and the loader says what the rows held.
"""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from vlfix._engine import selection
from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import EachClass
from vlfix._seams import places
from vlfix._seams.hooks import Hooks, arguments_of_a_step, before_any_update
from vlfix._seams.models import takes
from vlfix._seams.run import at_event, until_the_end
from vlfix._seams.towers import Sight, kinds_taken, tower_for
from vlfix._seams.trainers.column_readers import columns_in_other_use, noting_reads
from vlfix._seams.trainers.parts import has_environments
from vlfix._seams.trainers.ranks import Poll, from_all_ranks
from vlfix._seams.trainers.rows import images_of, rows_of
from vlfix._seams.trainers.samples import sample_of
from vlfix._seams.trainers.state import state_of
from vlfix._seams.trainers.unseen import ALONE, FURTHER, PLACE, Column
from vlfix._seams.training import TRAINER
from vlfix._seams.upstream import Module, Trainer
from vlfix.patches.images import _remedies
from vlfix.patches.images._rows_of_a_run import RowsOfARun


@dataclass(frozen=True)
class _Suspicion:
    words: str
    is_certain: bool = True
    column: Column | None = None


def _reward_models(trainer: Trainer) -> list[Module]:
    import torch

    functions = vars(trainer).get("reward_funcs")
    held = [*(functions if isinstance(functions, list) else ()), vars(trainer).get("reward_model")]
    return list(filter(kinds_taken, (cast(Module, each) for each in held if isinstance(each, torch.nn.Module))))


class _Watch:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._policy, self.rows = trainer, Sight(trainer.model), RowsOfARun(trainer)
        self._judges = {model: Sight(model) for model in _reward_models(trainer)}
        self._poll, self._micro_batches, self._inputs = Poll(trainer), 0, cast(Any, None)
        self._ever_shown: set[str] = set()
        self._removed: list[Column] | None = None
        self._settled: set[Column] = set()
        """The columns whose media a tower has encoded, that the user's code reads, or that have had their warning."""

    def _in_doubt(self) -> dict[Column, int]:
        """Returns each column that is not settled, with the number of the first micro-batch that has it."""
        shown = set[str]().union(*(sight.shown for sight in (self._policy, *self._judges.values())))
        columns = self.rows.collated() | dict.fromkeys(self._removed or (), 0)
        for column in columns.keys() - self._settled:
            is_shown = not shown.isdisjoint(
                tower_for(column.kind) if column.role == ALONE else {column.kind} - {"image"}
            )
            if column.role == PLACE or column.kind not in self._policy.kinds or is_shown:
                self._settled.add(column)
        return {column: number for column, number in columns.items() if column not in self._settled}

    def run_a_micro_batch(self, stock: Any, *args: Any, **kwargs: Any) -> object:
        trainer, self._inputs = self._trainer, arguments_of_a_step(args, kwargs).get("inputs")
        self._micro_batches += 1
        with contextlib.ExitStack() as stack:
            reading = stack.enter_context(contextlib.ExitStack())

            def give_the_rewards_back() -> None:
                """In an ordinary run the rollout settles every column, so the rewards are called as they are."""
                if not self._in_doubt():
                    reading.close()

            stack.enter_context(self._policy.watching(True, trainer.model_wrapped, give_the_rewards_back))
            for sight in self._judges.values():
                stack.enter_context(sight.watching(needs_gradients=False))
            if self._in_doubt():
                reading.enter_context(noting_reads(trainer, lambda: {column.name for column in self._in_doubt()}))
            try:
                with before_any_update(trainer, self._end_micro_batch):
                    return stock(*args, **kwargs)
            except (KeyError, TypeError, ValueError) as error:
                self._explain(error)
                raise

    def _explain(self, error: Exception) -> None:
        """Some releases crash on images that they cannot pass on, with an error that does not say so."""
        is_of_images = re.search("pixel_values|'images'|`images` are expected", str(error))
        if is_of_images and not str(error).startswith("vlfix") and not self._policy.shown:
            for column in [column for column in self._in_doubt() if _remedies.cannot_pass_on(self._trainer, column)]:
                raise ValueError(f"vlfix: {_remedies.of_a_column(self._trainer, column)}") from error

    def _of_the_columns(self) -> list[_Suspicion]:
        trainer, is_first = self._trainer, self._removed is None
        if is_first:
            self._removed = []
            with contextlib.suppress(Exception):  # a cell that the run never reads may well be corrupt
                self._removed = self.rows.removed(has_seen_media=bool(self._policy.shown))
        due = [column for column, number in self._in_doubt().items() if number < self._micro_batches]
        if has_environments(trainer):  # each is given the whole row
            return []
        in_use = columns_in_other_use(trainer) if due or is_first else set()
        self._settled |= {column for column in due if column.name in in_use}
        found = [
            _Suspicion(_remedies.of_a_column(trainer, column), _remedies.is_certain(trainer, column), column)
            for column in sorted(set(due) - self._settled, key=lambda each: (each.role != FURTHER, each.name))
        ]
        if is_first and not found and not self._policy.shown and not self.rows.collated():
            with contextlib.suppress(Exception):
                names = [name for name in self.rows.columns_of_names() if name not in in_use]
                found += [_Suspicion(_remedies.of_names(name), is_certain=False) for name in names]
        return found

    def _of_the_placeholders(self) -> list[_Suspicion]:
        given = self._policy.shown_to_the_passes()
        collated = [column for column, number in self.rows.collated().items() if number < self._micro_batches]
        columns = (*collated, *(self._removed or ()))
        expected = {column.kind for column in columns if column.role in (ALONE, PLACE)}
        # A trainer that is given rows samples its own tokens, and a model may sample placeholders.
        has_ids = isinstance(self._inputs, Mapping) and any(hasattr(value, "shape") for value in self._inputs.values())
        suspected = self._policy.kinds if has_ids and not given else expected | (set() if given else self._ever_shown)
        return [
            _Suspicion(_remedies.of_placeholders(self._trainer, kind))
            for kind in sorted(self._policy.kinds & suspected - given)
            if self._policy.has_placeholders(kind, counts_one=kind in expected and not self._ever_shown)
        ]

    def _of_the_reward_models(self) -> list[_Suspicion]:
        blind = {
            type(model).__name__: sight for model, sight in self._judges.items() if sight.passes and not sight.shown
        }
        rows = [row for row in rows_of(self._inputs) if isinstance(row, Mapping)] if blind else []
        kinds = {kind for row in rows for kind in sample_of(row.get("prompt"), images_of(row)).kinds}
        return [_Suspicion(_remedies.of_a_reward_model(name)) for name, sight in blind.items() if kinds & sight.kinds]

    def _end_micro_batch(self, _: bool) -> None:
        if not self._trainer.accelerator.sync_gradients:
            return
        # A model that has been compiled in parts, or rewritten, may have made passes that no hook saw.
        found = [*self._of_the_columns(), *self._of_the_placeholders()] if self._policy.passes else []
        found += self._of_the_reward_models()
        self._ever_shown, self._inputs = self._ever_shown | self._policy.shown, None
        for sight in (self._policy, *self._judges.values()):
            sight.clear()
        if self._poll.any(bool(found)):
            self._conclude(found)

    def _conclude(self, found: list[_Suspicion]) -> None:
        of_the_ranks = from_all_ranks(self._trainer, [(found, self._settled, self._ever_shown)])
        self._settled = self._settled.union(*(settled for _, settled, _ in of_the_ranks))
        found = [each for of_a_rank, _, _ in of_the_ranks for each in of_a_rank if each.column not in self._settled]
        columns = [each.column for each in found if each.column]
        in_force = {fault.id for fault in selection.patched_faults()}
        if (fault_id := _remedies.fault_for(self._trainer, [*columns, *self.rows.collated()])) not in in_force:
            found = []
        for each in [each for each in found if each.is_certain]:
            moved = state_of(self._trainer).what_moved
            raise ValueError(f"vlfix: {each.words} {moved}{' ' if moved else ''}To go on regardless, skip {fault_id}.")
        for each in dict.fromkeys(found):
            if each.column or not any(shown for _, _, shown in of_the_ranks):
                warn(f"{each.words} If it is only a record, all is well.")
        self._settled.update(columns)


def begin_the_watch(trainer: Trainer) -> None:
    if kinds_taken(trainer.model) or _reward_models(trainer):
        watch, stack = _Watch(trainer), until_the_end(trainer)
        stack.enter_context(watch.rows.watching())
        stack.callback(Hooks(trainer, training_step=watch.run_a_micro_batch).remove)


def note_the_given_dataset(call: Call) -> object:
    """TRL's constructors tokenize the rows, and may drop or overwrite the columns that held their media."""
    given, result = call.get("train_dataset"), call.run()
    state_of(call.instance).given_dataset = given, getattr(call.instance, "train_dataset", None)
    return result


WATCH = (
    at_event("on_train_begin", begin_the_watch, places.Run.WATCH),
    EachClass(
        "__init__",
        target=TRAINER,
        where=lambda cls: cls.__module__.startswith("trl.") and takes(cls, "__init__", "train_dataset"),
        around=note_the_given_dataset,
        place=places.Constructor.GIVEN_DATASET,
    ),
)
