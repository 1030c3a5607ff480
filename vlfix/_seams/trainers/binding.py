"""Fixes that name a step of a trainer, which `specs` turns into a method of each."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vlfix._engine.records import EachClass, Fix, Wrap
from vlfix._seams.models import takes
from vlfix._seams.trainers.specs import SPECS, Method, Step, TrainerSpec


@dataclass(frozen=True, eq=False)
class AtTrainer(Fix):
    """That step of every trainer that has it."""

    step: Step
    reads: tuple[str, ...] = ()
    """The trainer's attributes that the fix relies on, and the names that it looks for in the trainer's code."""

    def _methods(self) -> Iterator[tuple[TrainerSpec, Method, dict[str, Any]]]:
        """Yields each method of this step, with the fields of a fix for it."""
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(Fix) if each.name != "needs"}
        for spec in SPECS:
            for method in [method for method in spec.methods if method.step == self.step]:
                # The patch has already judged this fix's own `only_on`.
                releases = {"trl": ",".join(filter(None, (spec.releases, method.releases)))}
                yield spec, method, fields | {"trainer": spec.name, "only_on": releases}

    @functools.cached_property
    def trainers(self) -> frozenset[str]:
        return frozenset(spec.name for spec, _, _ in self._methods())

    def targets(self) -> Sequence[Wrap | EachClass]:
        return [
            Wrap(
                f"{spec.module}:{method.owner or spec.name}.{method.name}",
                method.signature_of,
                feature=method.feature,
                attributes={
                    name: {"trl": releases}
                    for name, releases in spec.attributes.items()
                    if name.rpartition(":")[2] in self.reads
                },
                needs=tuple(
                    dict.fromkeys(method.renamed.get(name, name) for name in (*method.parameters, *self.needs))
                ),
                **fields,
            )
            for spec, method, fields in self._methods()
        ]


class InOverrides(AtTrainer):
    """That step in each subclass that overrides it, and takes the parameters in `needs`.

    Such a fix runs twice where the override calls `super()`. It must act only on evidence from the call itself.
    """

    def _is_overridden(self, spec: TrainerSpec, method: Method, cls: type) -> bool:
        return cls not in getattr(spec.bound_class(), "__mro__", ()) and takes(cls, method.name, *self.needs)

    def targets(self) -> Sequence[Wrap | EachClass]:
        return [
            EachClass(
                method.name,
                where=functools.partial(self._is_overridden, spec, method),
                target=f"{spec.module}:{spec.name}",
                needs=self.needs,
                **fields,
            )
            for spec, method, fields in self._methods()
        ]
