"""ZeRO-3's record of the order in which a pass calls its modules, by which it prefetches their weights."""

from typing import Any

from vlfix._seams.upstream import Module


def coordinator_of(engine: Module) -> Any:
    """Returns the object that keeps the record, or None without ZeRO-3."""
    optimizer = vars(engine).get("optimizer")
    return getattr(getattr(optimizer, "parameter_offload", optimizer), "param_coordinator", None)


def forget_the_order_of_modules(engine: Module) -> None:
    if (coordinator := coordinator_of(engine)) is not None and not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
