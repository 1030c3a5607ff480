"""Runs the model's calls in one scoring call on their real tokens, with each prompt once.

With whole weights, the new prompts get a pass of their own, and the completions a second one without pixels. Elsewhere
each module must be called exactly once, as on the other ranks, so one pass takes both.
"""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call, Parameters
from vlfix._seams import sharing
from vlfix._seams.models import is_model, submodules
from vlfix._seams.trainers.pixels import entries_by_row
from vlfix._seams.trainers.redeeming import redeem
from vlfix._seams.trainers.tickets import are_tickets
from vlfix._seams.upstream import Module, Tensor
from vlfix.patches.speedups import _decoders
from vlfix.patches.speedups._checksums import on_device
from vlfix.patches.speedups._layout import Layout, TokenRun
from vlfix.patches.speedups._mixers import InPlaceOfAMask, hook_the_mixers
from vlfix.patches.speedups._prompts import Prompts
from vlfix.patches.speedups._rows import RowSummary

ID = "shared-prompt"
_MOST_OF_THE_TOKENS = 0.9
"""Above this share of the padded batch, the copies that the mixers need cost more memory than is saved."""
_FOR_POSITIONS = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")


@dataclass
class Carry:
    """The prompts that outlive a call of the model."""

    open: list[Prompts] = field(default_factory=list)
    closed: list[Prompts] = field(default_factory=list)
    """Those whose gathered gradient the loss at hand must hand back."""
    has_been_used: bool = False


@dataclass
class ScoringCall:
    """One call of the trainer's scoring method, which may cut its rows into several calls of the model."""

    decoder: Module
    rows: list[RowSummary]
    edge: int
    """The prompts' padded length."""
    has_two_passes: bool
    has_a_two_way_prompt: bool
    carry: Carry
    next_rows: list[RowSummary]
    """Those of the next micro-batch of this optimizer step."""
    must_reach_the_tower: bool
    """Rows that are left out would have given the tower a gradient of zero, and Adam or another rank needs it."""
    done: int = 0


def backbone_of(model: Module, decoder: Module) -> Module:
    """Returns the outermost model beneath the head. Every scoring method calls it."""
    models = [part for part in submodules(model) if is_model(type(part)) and decoder in submodules(part)]
    head = models[0].get_output_embeddings()
    return next(part for part in models if head not in submodules(part))


class SharedPasses:
    def __init__(self, scoring: ScoringCall, chunk: Call) -> None:
        self._scoring, self._chunk, self._decoder = scoring, chunk.by_name(), scoring.decoder
        self._first, self._left = scoring.done, len(chunk.get("input_ids"))
        self._is_inside, self._tokens_run = False, 0
        self._layout: Layout | None = None
        self._has_two_passes = False
        self._stepping = contextlib.ExitStack()
        self._latest: tuple[Tensor, int, Tensor] | None = None

    @contextlib.contextmanager
    def hooked(self, backbone: Module) -> Iterator[None]:
        with (
            self._stepping,
            backbone.register_forward_pre_hook(self._begin, with_kwargs=True),
            self._decoder.register_forward_pre_hook(self._before_the_decoder, with_kwargs=True),
            backbone.register_forward_hook(self._end, always_call=True),
        ):
            yield

    def _before_the_decoder(self, _: Module, args: object, inputs: dict[str, Any]) -> Any:
        # Gemma 4 would hand its later layers only the last tokens.
        return (args, inputs | {"logits_to_keep": 0}) if self._layout and "logits_to_keep" in inputs else None

    def _lay_out(self, layout: Layout, has_two_passes: bool) -> None:
        self._layout, self._has_two_passes = layout, has_two_passes
        self._tokens_run += len(layout)
        hook_the_mixers(_decoders.mixers_of(self._decoder), layout)
        self._stepping.enter_context(_decoders.round_each_layer(self._decoder, self._run_a_layer))

    def _run_a_layer(self, call: Call) -> object:
        layout, states = self._layout, call.get("hidden_states")
        assert layout is not None and states.shape[:2] == layout.shape
        for name in [name for name in _decoders.CACHE_NAMES if call.get(name) is not None]:
            call.set(name, None)  # the loss never reads it
        call.set("attention_mask", InPlaceOfAMask(layout, call.get("attention_mask"), self._has_two_passes))

        def pack(values: Tensor) -> Tensor:
            latest = self._latest
            return latest[2] if latest and values is latest[0] and values._version == latest[1] else layout.pack(values)

        def spread(tokens: Tensor) -> Tensor:
            self._latest = (rows := layout.spread(tokens)), rows._version, tokens
            return rows

        return _decoders.run_on(call, pack, spread)

    def _end(self, _: Module, __: object, output: Any) -> None:
        """Gives the experts' balancing loss router logits for every token of the padded batch."""
        layout, self._layout, self._latest = self._layout, None, None
        self._stepping.close()
        if layout is not None and (routed := getattr(output, "router_logits", None)):
            joined = [layout.with_the_held(("router", number), logits) for number, logits in enumerate(routed)]
            places = [layout.index("all", logits.device, layout.places.ravel) for logits in joined]
            output.router_logits = tuple(logits.index_select(0, at) for logits, at in zip(joined, places, strict=True))

    def _begin(self, backbone: Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        import torch

        scope, scoring = sharing.current(), self._scoring
        tokens = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        if self._is_inside or scope is None or tokens is None:
            return None
        first, count = scoring.done, min(len(tokens), self._left)
        rows = scoring.rows[first : first + count]
        if not scope.is_a_replay:
            scoring.done, self._left = first + count, self._left - count
        scope.count("tokens", tokens.shape[:2].numel())
        is_known, self._tokens_run = rows and not any(row.is_irregular for row in rows) and not args, 0
        if not is_known or _decoders.asks_for_every_token(self._decoder, inputs):
            return None
        # With gradients, a prompt is carried from one backward pass to the next, and not between the chunks of one.
        is_alone = scope.is_a_replay or (torch.is_grad_enabled() and count < len(scoring.rows))
        later = [] if is_alone else scoring.rows[first + count :][:count] or scoring.next_rows
        balances = inputs.get("output_router_logits", getattr(self._decoder.config, "output_router_logits", False))
        live = [at for at, row in enumerate(rows) if row.end > scoring.edge or balances]
        later = [row for row in later if row.end > scoring.edge or balances]
        # M-RoPE numbers a padded text row in one way beside media, and in another way in a call without any.
        is_mixed = hasattr(backbone, "get_rope_index") and len({bool(row.media) for row in rows}) > 1
        if self._may_take_two_passes(inputs, rows, live) and len(tokens) == count and not is_mixed:
            inputs = self._in_two_passes(
                backbone, inputs, first, rows, live, later, Carry() if is_alone else scoring.carry
            )
        else:
            self._in_one_pass(tokens.shape[:2], rows, live, scope.completion_length or 0)
        if self._layout is not None:
            acted(ID)
            scope.shared.add(ID)
            scope.count("tokens", spared=tokens.shape[:2].numel() - self._tokens_run)
        return args, inputs

    def _may_take_two_passes(self, inputs: Mapping[str, Any], rows: list[RowSummary], live: list[int]) -> bool:
        scoring = self._scoring
        skips_the_tower = any(row.media for row in rows) and not any(rows[at].media for at in live)
        if not scoring.has_two_passes or (skips_the_tower and scoring.must_reach_the_tower):
            return False
        has_an_empty_prompt = any(row.start >= scoring.edge - 1 for row in rows)
        is_late = any(rows[at].has_late_media for at in live)
        return inputs.get("input_ids") is not None and not has_an_empty_prompt and not is_late

    def _in_one_pass(
        self, shape: Sequence[int], rows: list[RowSummary], live: list[int], completion_length: int
    ) -> None:
        """Blank rows may follow the real ones, and may have widened the batch on the left."""
        edge = shape[1] - completion_length
        shift, is_whole = edge - self._scoring.edge, self._scoring.has_a_two_way_prompt
        keys: list[Hashable] = [(at,) if row.has_late_media else row.key for at, row in enumerate(rows)]
        spans = [TokenRun(key, row.start + shift, row.end + shift) for key, row in zip(keys, rows, strict=True)]
        spans += [TokenRun((at,), edge - 1, edge) for at in range(len(rows), shape[0])]
        # The prompt's last token gives the first log-prob, so it runs with the completion wherever it can.
        is_whole = is_whole or any(rows[at].has_late_media for at in live)
        edge -= not is_whole
        prompts = list({spans[at].key: at for at in live if spans[at].start < edge}.values())
        live = [at for at in live if spans[at].end > edge]
        layout = Layout(spans, edge, shape[1], sorted(prompts), live) if prompts or live else _of_one_token(shape, edge)
        if len(layout) <= _MOST_OF_THE_TOKENS * shape[0] * shape[1]:
            self._lay_out(layout, has_two_passes=False)

    def _in_two_passes(
        self,
        backbone: Module,
        inputs: dict[str, Any],
        first: int,
        rows: list[RowSummary],
        live: list[int],
        later: list[RowSummary],
        carry: Carry,
    ) -> dict[str, Any]:
        shape, edge = inputs["input_ids"].shape, self._scoring.edge - 1
        wanted, known = {row.key for row in later}, {key for each in carry.open for key in each.lengths}
        new = {rows[at].key: at for at in live if rows[at].key not in known}
        tokens: float = sum(rows[at].end - edge for at in live)
        tokens += sum((edge - rows[at].start) / (2 if key in wanted else 1) for key, at in new.items())
        if tokens > _MOST_OF_THE_TOKENS * shape.numel():
            return inputs
        if len(new) == len(rows) and wanted.isdisjoint(new):  # only padding is saved
            self._in_one_pass(shape, rows, live, shape[1] - self._scoring.edge)
            return inputs
        if new:
            of_prompts = self._of_some_prompts(inputs, first, rows, sorted(new.values()))
            if of_prompts is None:
                self._in_one_pass(shape, rows, live, shape[1] - self._scoring.edge)
                return inputs
            carry.open.append(self._run_prompts(backbone, of_prompts, [rows[at] for at in sorted(new.values())]))
        if scope := sharing.current():
            images = sum(row.media for row in rows)
            scope.count("images", images, images - sum(rows[at].media for at in new.values()))
        held = self._take(carry, {rows[at].key for at in live}, later)
        spans = [TokenRun(row.key, row.start, row.end) for row in rows]
        self._lay_out(Layout(spans, edge, shape[1], [], live, held) if live else _of_one_token(shape, edge), True)
        return _without_pixels(backbone, inputs)

    def _take(self, carry: Carry, needed: set[int], later: list[RowSummary]) -> list[Prompts]:
        """Returns the prompts that this call reads. They stay open if the next one reads them and has the room."""
        room = self._scoring.edge * len(self._scoring.next_rows or later)
        known = {key for each in carry.open for key in each.lengths}
        room -= sum({row.key: self._scoring.edge - row.start for row in later if row.key not in known}.values())
        held, still_open, carry.has_been_used = list[Prompts](), list[Prompts](), True
        for prompts in carry.open:
            size = sum(prompts.lengths.values())
            stays = any(row.key in prompts.lengths for row in later) and size <= room
            room -= size * stays
            (still_open if stays else carry.closed).append(prompts)
            if not needed.isdisjoint(prompts.lengths):
                held.append(prompts.cut_from_the_graph() if stays else prompts)
        carry.open, carry.closed = still_open, [prompts for prompts in carry.closed if prompts.gathered()]
        return held

    def _of_some_prompts(self, inputs: dict[str, Any], first: int, rows: list[RowSummary], chosen: list[int]) -> Any:
        """Returns the model's inputs for these rows' prompts, or None where they cannot be told apart by row."""
        if any(row.media for row in rows) and not any(rows[at].media for at in chosen):
            return None  # the tower would get a batch of no images
        shape, edge = inputs["input_ids"].shape, self._scoring.edge
        media: Any = self._chunk.get("images", self._chunk.get("pixel_values"))
        start = first - self._first
        index, selected, owned = on_device(chosen, inputs["input_ids"].device), dict[str, Any](), None
        if not are_tickets(media) and inputs.get("pixel_values") is not None:
            counts = {
                name: each[start : start + len(rows)]
                for name in ("num_images", "num_tiles")
                if (each := self._chunk.get(name)) is not None
            }
            entries = [row.media for row in rows]
            if isinstance(media, list):
                owned = entries_by_row(inputs | {"num_images": entries}, len(rows))
            else:
                owned = entries_by_row(inputs | {"num_images": [1] * len(rows)} | counts, len(rows), entries)
        for name, value in inputs.items():
            if owned and name in owned:
                selected[name] = _of_these_rows(value, owned[name], chosen)
            elif name == "position_ids" and value is not None:
                selected[name] = (value if value.shape[-2] == 1 else value.index_select(-2, index))[..., :edge]
            elif name == "cache_position" and value is not None:
                selected[name] = value[:edge]
            elif getattr(value, "shape", None) == shape and not value.is_floating_point():
                selected[name] = value[:, :edge].index_select(0, index)
            elif value is None or isinstance(value, bool | int | float | str):
                selected[name] = value
            elif not are_tickets(media):
                return None
        if are_tickets(media):  # the processor makes all the rest again, for these rows
            selected["pixel_values"] = media[start : start + len(rows)].index_select(0, index)
        return selected | {"use_cache": False}

    def _run_prompts(self, backbone: Module, inputs: dict[str, Any], rows: list[RowSummary]) -> Prompts:
        import torch

        edge = self._scoring.edge - 1
        layout = Layout(
            [TokenRun(row.key, row.start, edge) for row in rows], edge, edge + 1, list(range(len(rows))), []
        )
        layout.written, self._is_inside = (written := dict[Any, Any]()), True
        try:
            self._lay_out(layout, has_two_passes=True)
            with sharing.within(has_distinct_prompts=True):
                backbone(**inputs)
        finally:
            layout.written, self._is_inside = None, False  # a replay writes nothing, and the graph holds the layout
        torch.clear_autocast_cache()  # a cast that both passes read would gather their gradients
        return Prompts({row.key: edge - row.start for row in rows}, written)


def _of_these_rows(values: Tensor, counts: Sequence[int], rows: list[int]) -> Tensor:
    """Neighbouring rows need no copy of their pixels."""
    import torch

    if rows[-1] - rows[0] < len(rows):
        return values[sum(counts[: rows[0]]) : sum(counts[: rows[-1] + 1])]
    parts = values.split(list(counts))
    return torch.cat([parts[row] for row in rows])


def _of_one_token(shape: Sequence[int], edge: int) -> Layout:
    """Nothing here is scored, but each weight must still get its gradient of zero."""
    return Layout([TokenRun((at,), edge, edge + 1) for at in range(shape[0])], edge, shape[1], [], [0])


def _without_pixels(backbone: Module, inputs: dict[str, Any]) -> dict[str, Any]:
    """Keeps what the model needs for its positions and masks."""
    call = Call(backbone.forward, Parameters(type(backbone).forward), [backbone], inputs)
    redeem(call)
    shape = inputs["input_ids"].shape

    def is_of_the_tower(name: str, value: object) -> bool:
        is_per_token = getattr(value, "shape", None) == shape or name in ("position_ids", "cache_position")
        return hasattr(value, "shape") and not is_per_token and name not in _FOR_POSITIONS

    return {name: value for name, value in call.kwargs.items() if not is_of_the_tower(name, value)}
