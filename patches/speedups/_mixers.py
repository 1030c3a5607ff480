"""Gives the one part of a layer that mixes tokens its rows back, when the layer has been handed a `Layout`.

The layout travels in the attention mask's place, so a checkpoint's replay gets it too. Code that takes it for a mask
raises an error, and cannot go on with wrong numbers.
"""

import functools
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from vlfix._seams.attention import uses_flash
from vlfix._seams.models import Overlay, class_of, names_used
from vlfix._seams.upstream import Module, Tensor
from vlfix.patches.speedups._layout import Block, Layout

_BACKEND = "vlfix_layout"
_FOR_THE_OUTPUT = "_vlfix_finish"


class InPlaceOfAMask:
    def __init__(self, layout: Layout, mask: Tensor | None, has_a_pass_of_prompts: bool) -> None:
        self.layout, self.mask, self.has_a_pass_of_prompts = layout, mask, has_a_pass_of_prompts


def _functions() -> Any:
    return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS


def _mask_of(given: InPlaceOfAMask, block: Block, like: Tensor) -> Tensor | None:
    """Cuts the block out of the model's own mask, so that windows and two-way images stay as they are."""
    import torch

    layout, mask = given.layout, given.mask
    if mask is not None:
        rows = layout.index((block, "rows"), mask.device, lambda: block.rows)
        return (
            mask.expand(layout.shape[0], -1, -1, -1)[:, :, block.queries, block.keys]
            .index_select(0, rows)
            .to(like.device)
        )
    if block.queries == block.keys:
        return None
    sizes = [columns.stop - columns.start for columns in (block.queries, block.keys)]
    return like.new_ones(sizes, dtype=torch.bool).tril(sizes[1] - sizes[0]).expand(len(block.rows), 1, -1, -1)


def _attend_in_blocks(attend: Any, given: InPlaceOfAMask, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    import torch

    layout, outputs = given.layout, []
    for block in layout.blocks:
        states = [layout.padded(queries, block, block.queries, has_the_held=False)]
        states += [layout.padded(each, block, block.keys) for each in (keys, values)]
        # The mask is kept beside its cut, so that its id stays its own.
        make = functools.partial(lambda block: (_mask_of(given, block, queries), given.mask), block)
        mask, _ = layout.once((block, id(given.mask), queries.device), make)
        output = attend(*(each.transpose(1, 2) for each in states), mask)[0]
        outputs.append(layout.unpadded(output, block))
    return torch.cat(outputs)[None]


def _attend_by_flash(attend: Any, layout: Layout, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The kernel takes runs of any lengths, and lines each run's last query up with its last key."""
    import numpy

    (*lengths, places), device, options = layout.runs, queries.device, dict[str, Any]()
    for side, sizes in zip("qk", lengths, strict=True):
        edges = numpy.cumsum([0, *sizes], dtype="int32")
        options[f"cu_seq_lens_{side}"] = layout.index(("edges", side), device, edges.copy)
        options[f"max_length_{side}"] = int(sizes.max())
    options["position_ids"] = layout.index("positions", device, lambda: numpy.arange(len(layout))[None])
    states = [queries, *(each.index_select(0, layout.index("keys", device, places.copy)) for each in (keys, values))]
    return attend(*(each[None].transpose(1, 2) for each in states), None, **options)[0]


def _attend(module: Module, queries: Tensor, keys: Tensor, values: Tensor, *args: Any, **options: Any) -> Any:
    given, config = (
        args[0] if args else options.pop("attention_mask"),
        getattr(module.config, "_beneath", module.config),
    )
    if config._attn_implementation == "eager":
        function = sys.modules[class_of(module).__module__].eager_attention_forward
    else:
        function = _functions()[config._attn_implementation]

    def attend(*inputs: Any, **more: Any) -> Any:
        return function(Overlay(module, config=config), *inputs, *args[1:], **options | more)

    if not isinstance(given, InPlaceOfAMask):  # another thread's call
        return attend(queries, keys, values, given)
    queries, keys, values = (each[0].transpose(0, 1) for each in (queries, keys, values))
    keys, values = (given.layout.with_the_held((id(module), part), each) for part, each in enumerate((keys, values)))
    if uses_flash(config):
        return _attend_by_flash(attend, given.layout, queries, keys, values), None
    return _attend_in_blocks(attend, given, queries, keys, values), None


def _before_attention(module: Module, args: Any, kwargs: dict[str, Any]) -> None:
    is_laid_out = any(isinstance(each, InPlaceOfAMask) for each in (*args, kwargs.get("attention_mask")))
    if is_laid_out and not isinstance(module.config, Overlay):
        vars(module)["config"] = Overlay(module.config, _attn_implementation=_BACKEND)


def _after_attention(module: Module, *_: object) -> None:
    vars(module)["config"] = getattr(module.config, "_beneath", module.config)


class _PromptState:
    """The cache of one call to a linear attention. It only ever reads the held prompts, so a replay gets the same."""

    def __init__(self, layout: Layout, module: Module) -> None:
        self._layout, self._name = layout, id(module)

    def _held(self, part: str) -> Tensor | None:
        return self._layout.of_each_row((self._name, part), self._layout.blocks[0]) if self._layout.held else None

    def _keep(self, part: str, state: Tensor) -> None:
        if self._layout.written is not None:
            self._layout.written[self._name, part] = state

    def update_conv_state(self, inputs: Tensor, *_: object, conv_kernel_size: int, **__: object) -> Tensor:
        import torch

        if (earlier := self._held("inputs")) is not None:
            return torch.cat([earlier, inputs], -1)
        last = inputs[..., -conv_kernel_size:]
        self._keep("inputs", torch.nn.functional.pad(last, (conv_kernel_size - last.shape[-1], 0)))
        return inputs

    def get_recurrent_state(self, *_: object, **__: object) -> Tensor | None:
        return self._held("state")

    def update_recurrent_state(self, state: Tensor, *_: object, **__: object) -> None:
        self._keep("state", state)

    def get_conv_state(self, *_: object, **__: object) -> None:
        return None

    def get_recurrent_states_to_keep(self, *_: object) -> int:
        return 0


@functools.cache
def _continues_a_state(cls: type) -> bool:
    return {"get_recurrent_state", "get_recurrent_states_to_keep", "causal_conv1d_forward"} <= names_used(
        cls, "forward"
    )


def _before_linear_attention(module: Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Hands it padded rows. Unless it can go on from a prompt's state, those hold the prompt again."""
    import torch

    if not isinstance(given := kwargs.get("attention_mask"), InPlaceOfAMask):
        return None
    layout, tokens, block = given.layout, kwargs["hidden_states"][0], given.layout.blocks[-1]
    if given.has_a_pass_of_prompts and _continues_a_state(class_of(module)):
        columns, more = block.queries, {"cache": _PromptState(layout, module)}
        states = layout.padded(tokens, block, columns, has_the_held=False)
    else:
        rows = sorted({row for each in layout.blocks for row in each.rows})
        whole = slice(min(each.keys.start for each in layout.blocks), block.keys.stop)
        block, columns, more = layout.once("whole rows", lambda: Block(rows, whole, whole)), whole, {}
        states = layout.padded(layout.with_the_held(id(module), tokens), block, columns)
    # Zeros on the left leave the state at zero.
    is_real = layout.index((block, "real"), states.device, lambda: layout.is_real[block.rows, columns, None])
    states = states.where(is_real, 0)

    def finish(output: Tensor) -> Tensor:
        parts = []
        for inner in layout.blocks:
            among = functools.partial(list[int], map(block.rows.index, inner.rows))
            places = layout.index((inner, "among"), output.device, among)
            part = output if inner.rows == block.rows else output.index_select(0, places)
            parts.append(
                layout.unpadded(
                    part[:, inner.queries.start - columns.start : inner.queries.stop - columns.start], inner
                )
            )
        return torch.cat(parts)[None]

    setattr(states, _FOR_THE_OUTPUT, finish)
    return args, kwargs | more | {"hidden_states": states, "attention_mask": None}


def _after_linear_attention(_: Module, __: object, kwargs: dict[str, Any], output: Tensor) -> Tensor | None:
    finish = vars(kwargs["hidden_states"]).pop(_FOR_THE_OUTPUT, None) if "hidden_states" in kwargs else None
    return finish(output) if finish else None


def _remove(handles: Sequence[Any]) -> None:
    for handle in handles:
        handle.remove()


def hook_the_mixers(mixers: Sequence[Module], layout: Layout) -> None:
    """The hooks last as long as the layout does, which a checkpoint keeps until its replay."""
    _functions()[_BACKEND] = _attend
    handles = []
    for mixer in mixers:
        if "conv1d" in mixer._modules:
            handles.append(mixer.register_forward_pre_hook(_before_linear_attention, with_kwargs=True))
            handles.append(mixer.register_forward_hook(_after_linear_attention, with_kwargs=True, prepend=True))
        else:
            handles.append(mixer.register_forward_pre_hook(_before_attention, with_kwargs=True))
            handles.append(mixer.register_forward_hook(_after_attention, always_call=True))
    weakref.finalize(layout, _remove, handles)
