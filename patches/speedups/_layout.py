"""A padded batch as one row of its real tokens: the prompts that this pass runs, and then the completions.

A layer treats each token by itself, so only its mixer needs the rows again. The index arithmetic is done on the host,
once for all layers.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from vlfix._seams.upstream import Device, Tensor
from vlfix.patches.speedups._prompts import Prompts, States


@dataclass(frozen=True)
class TokenRun:
    key: Hashable
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows and columns of the padded batch, as a mixer takes them."""

    rows: list[int]
    queries: slice
    keys: slice


class Layout:
    """The columns before `edge` are prompts. Each prompt that a row needs is `held`, or is run by one of `prompts`."""

    def __init__(
        self,
        spans: Sequence[TokenRun],
        edge: int,
        width: int,
        prompts: list[int],
        live: list[int],
        held: Sequence[Prompts] = (),
    ) -> None:
        import numpy

        self.spans, self.edge, self.shape, self.held = spans, edge, (len(spans), width), held
        self.written: States | None = None
        """What a pass of prompts alone leaves for their completions."""
        self._known: dict[Hashable, Any] = {}
        lengths = [*(pair for each in held for pair in each.lengths.items())]
        self._before = sum(length for _, length in lengths)
        lengths += [(spans[row].key, edge - spans[row].start) for row in prompts]
        firsts = numpy.cumsum([0, *(length for _, length in lengths)])
        self._numbers = {key: number for number, (key, _) in enumerate(lengths)}

        columns, is_live = numpy.arange(width), numpy.isin(numpy.arange(len(spans)), live)
        starts, ends = (numpy.array([[getattr(span, side)] for span in spans]) for side in ("start", "end"))
        numbers = numpy.array([[self._numbers.get(span.key, -1)] for span in spans])
        in_a_prompt = (columns >= starts) & (columns < edge) & (numbers >= 0)
        in_a_completion = (columns >= edge) & (columns < ends) & is_live[:, None]
        self.is_real = in_a_prompt | in_a_completion
        self.places = numpy.where(in_a_prompt, firsts[numbers] + columns - starts, 0)
        """Each token's place among the held tokens and those of this pass. It is 0 for padding."""
        self.places[in_a_completion] = firsts[-1] + numpy.arange(in_a_completion.sum())
        flat = numpy.arange(self.places.size).reshape(self.shape)
        self._kept = numpy.concatenate([flat[prompts][in_a_prompt[prompts]], flat[in_a_completion]])

        self.blocks: list[Block] = []
        if prompts:
            self.blocks.append(Block(prompts, *[slice(int(starts[prompts].min()), edge)] * 2))
        if live:
            end = min(max(int(ends[live].max()), edge + 2), width)  # kernels take one token for a decode step
            self.blocks.append(Block(live, slice(edge, end), slice(int(starts[live].min()), end)))

    def __len__(self) -> int:
        return len(self._kept)

    def once(self, name: Hashable, make: Callable[[], Any]) -> Any:
        if name not in self._known:
            self._known[name] = make()
        return self._known[name]

    def index(self, name: Hashable, device: Device, make: Callable[[], Any]) -> Tensor:
        """Returns an array of the host's as a tensor. Under a `device_map`, each layer may be on another device."""
        import torch

        return self.once((name, device), lambda: torch.as_tensor(make()).to(device, non_blocking=True))

    def pack(self, values: Tensor) -> Tensor:
        """Turns [..., rows or 1, length, width] into [..., 1, tokens, width]."""
        size = values.shape[-3] * self.shape[1]
        kept = self.index(("kept", size), values.device, lambda: self._kept % size)
        return values.flatten(-3, -2).index_select(-2, kept).unsqueeze(-3)

    def spread(self, tokens: Tensor) -> Tensor:
        """Turns [1, tokens, ...] into [rows, length, ...]. The places that this pass did not run get any value."""
        in_the_pass = self.index("own", tokens.device, lambda: (self.places - self._before).clip(0).ravel())
        return tokens[0].index_select(0, in_the_pass).unflatten(0, self.shape)

    def with_the_held(self, name: Hashable, tokens: Tensor) -> Tensor:
        """Puts the held prompts' values of this name before these, [tokens, ...]. A pass of prompts keeps them."""
        import torch

        if self.written is not None:
            self.written[name] = tokens
        return torch.cat([*(each.states[name] for each in self.held), tokens]) if self.held else tokens

    def of_each_row(self, name: Hashable, block: Block) -> Tensor:
        """Returns a held value that has an entry for each prompt, for each of the block's rows."""
        import torch

        values = torch.cat([each.states[name] for each in self.held])
        numbers = self.index(
            "numbers", values.device, lambda: [self._numbers[self.spans[row].key] for row in block.rows]
        )
        return values.index_select(0, numbers)

    def padded(self, tokens: Tensor, block: Block, columns: slice, has_the_held: bool = True) -> Tensor:
        """Lays [tokens, ...] out as [the block's rows, these columns, ...]."""
        first, name = 0 if has_the_held else self._before, (block, columns.start, columns.stop, has_the_held)
        places = self.index(name, tokens.device, lambda: (self.places[block.rows, columns] - first).clip(0).ravel())
        return tokens.index_select(0, places).unflatten(0, (len(block.rows), -1))

    def unpadded(self, values: Tensor, block: Block) -> Tensor:
        """Takes the real tokens out of [the block's rows, its queries, ...]."""
        is_real = self.is_real[block.rows, block.queries]
        return values.flatten(0, 1).index_select(
            0, self.index(block, values.device, lambda: is_real.ravel().nonzero()[0])
        )

    @functools.cached_property
    def runs(self) -> tuple[Any, Any, Any]:
        """For flash attention: each run's number of queries and of keys, and the places of all those keys."""
        import numpy

        parts = [
            (
                self.is_real[b.rows, b.queries].sum(1),
                (real := self.is_real[b.rows, b.keys]).sum(1),
                self.places[b.rows, b.keys][real],
            )
            for b in self.blocks
        ]
        queries, keys, places = map(numpy.concatenate, zip(*parts, strict=True))
        return queries, keys, places
