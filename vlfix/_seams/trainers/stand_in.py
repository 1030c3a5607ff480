"""An object that a trainer takes for its processor while it tokenizes a dataset."""

from typing import Any

from vlfix._seams.upstream import Processor


class ProcessorStandIn:
    """A stream is tokenized later, and `datasets` caches rows by the processor's pickle. So a hook would not do."""

    def __init__(self, processor: Processor) -> None:
        self.beneath = processor

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # TRL asks whether it is a processor
        return self.beneath.__class__

    def __reduce_ex__(self, _: object) -> Any:
        return type(self), (self.beneath,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.beneath, name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.beneath(*args, **options)
