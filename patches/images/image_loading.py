"""The libraries drop an image's alpha channel, clip 16 bits to 8, and on some releases ignore a file's rotation.

Black ink on a transparent background becomes a black square. Here each row's images are loaded once, before the
rollout, so the rollout, the loss and vLLM get the same ones. An opaque, upright 8-bit image is passed on untouched.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.batch_forms import form_of
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.columns import is_stored
from vlfix._seams.trainers.loader import MENDED, Loader
from vlfix._seams.trainers.offline import Collation, conversations_in, edit_examples
from vlfix._seams.trainers.parts import has_environments
from vlfix._seams.trainers.ranks import stop_together
from vlfix._seams.trainers.row_edits import edit_rows
from vlfix._seams.trainers.rows import Row
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Processor, Trainer

ID = "image-loading"
_ROWS_LOOKED_AT = 256
_TOOL_TABLES = ("_sync_tool_dicts", "_async_tool_dicts")


def _loader_of(processor: Processor, goes_to_vllm: bool = False) -> Loader | None:
    """Returns None unless the model takes images of three channels."""
    image_processor = getattr(processor, "image_processor", None)
    mean = getattr(image_processor, "image_mean", None)
    if image_processor is None or (isinstance(mean, list | tuple) and len(mean) > 3):
        return None
    return Loader(image_processor, takes_paths=not goes_to_vllm and is_loaded_within("transformers", ">=4.56"))


def _loader_for(trainer: Trainer) -> Loader | None:
    goes_to_vllm = getattr(trainer, "use_vllm", False) and not getattr(trainer, "rollout_func", None)
    return _loader_of(trainer.processing_class, goes_to_vllm)


def _loaded(loader: Loader, row: Row, columns: Iterable[str], conversations: Iterable[str]) -> Row:
    """Returns the cells that change."""
    loaded = {name: loader.cell(row.get(name), f"the column `{name}`") for name in columns}
    loaded |= {name: loader.prompt(row.get(name)) for name in conversations}
    return {name: cell for name, cell in loaded.items() if cell is not row.get(name)}


def load_an_examples_images(collation: Collation, row: Row) -> Row:
    if not (loader := _loader_of(collation.processor)):
        return {}
    changes = _loaded(loader, row, ("image", "images"), conversations_in(row))
    acted(MENDED, loader.has_mended)
    if loader.complaints:
        raise ValueError(f"vlfix: {loader.complaints[0]} To go on regardless, skip {ID}.")
    return changes


def load_the_rows_images(trainer: Trainer, rows: Sequence[Row]) -> list[Row]:
    if not (loader := _loader_for(trainer)):
        return []
    # An environment is reset from the row, and should get it as written. This TRL takes all images from the prompts.
    if has_environments(trainer) and not trainer.rollout_func and form_of(trainer).scores_the_prompts_images(trainer):
        return []
    changes = [_loaded(loader, row, ["images" if "images" in row else "image"], ["prompt"]) for row in rows]
    acted(MENDED, loader.has_mended)
    stop_together(trainer, ID, loader.complaints)
    return changes


def load_the_observations(call: Call) -> None:
    if has_environments(call.instance) and call.accepts("prompts") and (loader := _loader_for(call.instance)):
        written = call.get("prompts")
        call.set("prompts", list(map(loader.prompt, written)))
        acted(ID, any(map(operator.is_not, written, call.get("prompts"))))
        acted(MENDED, loader.has_mended)
        stop_together(call.instance, ID, loader.complaints)


def _loading(tool: Callable[..., Any], loader: Loader) -> Callable[..., Any]:
    def loaded(result: object) -> Any:
        parts = loader.parts(result, "a tool's result")
        acted(ID, parts is not result)
        acted(MENDED, loader.has_mended)
        return parts

    def at_once(*args: object, **kwargs: object) -> Any:
        return loaded(tool(*args, **kwargs))

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return loaded(await tool(*args, **kwargs))

    return functools.wraps(tool)(awaited if inspect.iscoroutinefunction(tool) else at_once)


def load_the_tools_images(call: Call) -> object:
    trainer = call.instance
    if not (loader := _loader_for(trainer)):
        return call.run()
    tables = {name: vars(trainer)[name] for name in vars(trainer).keys() & _TOOL_TABLES}
    for name, rows in tables.items():
        setattr(trainer, name, [{key: _loading(tool, loader) for key, tool in tools.items()} for tools in rows])
    try:
        result = call.run()
    finally:
        vars(trainer).update(tables)
    stop_together(trainer, ID, loader.complaints)
    return result


def _has_an_image_to_mend(trainer: Trainer, micro_batches: Sequence[Any]) -> bool:
    """Looks at the step's rows. SFT, DPO and KTO hand it tensors, so there it looks at the first stored rows."""
    rows = [row for inputs, _ in micro_batches if isinstance(inputs, list) for row in inputs]
    if not rows and is_stored(dataset := trainer.train_dataset) and state_of(trainer).is_first(_has_an_image_to_mend):
        rows = dataset.select(range(min(len(dataset), _ROWS_LOOKED_AT)))
    loader = _loader_for(trainer)
    if loader is None:
        return False
    for row in rows:
        _loaded(loader, row, ("image", "images"), conversations_in(row))
    return loader.has_mended or bool(loader.complaints)


FAULT = Fault(
    id=ID,
    kind="wrong",
    trigger="Training on images that have a transparent background, 16 bits, or a rotation in their EXIF data.",
    setting="transparent or rotated images",
    effect="A transparent image reaches the model as a black square, a 16-bit one as white, a photo on its side.",
    remedy="Images are laid on white and turned upright, and 16-bit greyscale stops the run.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    stock_runs=(),
    evidence=_has_an_image_to_mend,
    upstream=["https://github.com/huggingface/transformers/issues/49003"],
    fixes=[
        *edit_rows(load_the_rows_images, places.AtRollout.IMAGE_LOADING),
        *edit_examples(load_an_examples_images, places.Collator.IMAGE_LOADING),
        AtTrainer(
            "planning", prepare=load_the_observations, place=places.AtRollout.OBSERVATIONS, only_on={"trl": ">=0.29"}
        ),
        AtTrainer("tools", around=load_the_tools_images, place=places.Tools.IMAGE_LOADING, reads=_TOOL_TABLES),
    ],
)
