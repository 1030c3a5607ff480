"""Runs one benchmark inside its stack, and holds the stopwatch and the memory gauge that they share."""

import importlib
import json
import os
import statistics
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vlfix._lab.doctor import hardware

Row = dict[str, Any]
Action = Callable[[], Any]


def row(what: str, figure: Any, target: str = "", **more: Any) -> Row:
    return {
        "what": what,
        "figure": float(f"{figure:.4g}") if isinstance(figure, float) else figure,
        "target": target,
        **more,
    }


def seconds(action: Action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def ratio(first: Callable[[], float], second: Callable[[], float], pairs: int) -> float:
    """The median of paired ratios. The order alternates, so that drift favours neither."""
    ratios = []
    for pair in range(pairs):
        times = {each: each() for each in ((first, second) if pair % 2 else (second, first))}
        ratios.append(times[first] / times[second])
    return statistics.median(ratios)


class Gauge(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.total = self.peak = 0

    def _free(self, key: int) -> None:
        self.total -= self.live.pop(key)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = {id(value.untyped_storage()) for value in args if torch.is_tensor(value)}
        for value in filter(torch.is_tensor, result if isinstance(result, tuple | list) else [result]):
            storage = value.untyped_storage()
            if id(storage) not in self.live and id(storage) not in given:
                self.live[id(storage)] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.total)
        return result


def peak_bytes(action: Action) -> int:
    """The most tensor memory that the action holds at once. What existed before, such as weights, is left out."""
    with Gauge() as gauge:
        action()
    return int(gauge.peak)


if __name__ == "__main__":
    module, function = sys.argv[1].split(":")
    rows = list(getattr(importlib.import_module(f"matrix.benchmarks.{module}"), function)())
    print("\n" + json.dumps({"hardware": f"{hardware()}, {os.cpu_count()} cores", "rows": rows}))
