"""Plans for the families that are written out in `_lab/families`, with TRL's defaults and rows in an Arrow dataset.

Those models are smaller than shrunk ones, and can be built on every release.
"""

import contextlib
import dataclasses
import functools
import io
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import datasets
import torch
import transformers
from PIL import Image
from trl import GRPOConfig

from vlfix._lab.case import gap
from vlfix._lab.families import processor
from vlfix._lab.families.parts import EOS
from vlfix._lab.installed_trl import needing_a_kernel
from vlfix._lab.models import build, gradients, noise
from vlfix._lab.steps.alone import Reference
from vlfix._lab.steps.plan import QUESTIONS, Plan, Spelling
from vlfix._lab.steps.recorded import StepRecorder, run_around
from vlfix._lab.steps.trainers import arguments_for, trainer_for
from vlfix._seams.upstream import Module, Tensor

_SIZES = ((16, 16), (24, 8), (16, 24), (8, 8))
_SCRATCH = tempfile.TemporaryDirectory(prefix="vlfix-")
_OUTPUT = f"{_SCRATCH.name}/out"
_SPELLING = Spelling(grows=True)
_LEFT_TO_TRL = ("loss_type", "top_k", "gradient_checkpointing_kwargs")


def small_image(seed: int) -> object:
    width, height = _SIZES[seed % len(_SIZES)]
    return Image.fromarray(((noise(height, width, 3, seed=seed) + 1) * 127).byte().numpy())


def dataset(counts: Sequence[int | None] = (1, 1, 1, 1), column: str | None = None) -> Any:
    """Returns rows with these numbers of images. None leaves the cell empty."""
    column = column or ("image" if set(counts) == {1} else "images")
    cells: list[Any] = [
        None if n is None else [small_image(row + 5 * i) for i in range(n)] for row, n in enumerate(counts)
    ]
    prompts = [[{"role": "user", "content": QUESTIONS[row % len(QUESTIONS)]}] for row in range(len(counts))]
    cells = [cell[0] if cell else None for cell in cells] if column == "image" else cells
    return datasets.Dataset.from_dict({"prompt": prompts, "row": list(range(len(counts))), column: cells})


def script(draw: int) -> list[int]:
    """Returns the ids that this draw is steered to. All these families spell alike."""
    return _SPELLING.ids(processor("llava").tokenizer, draw)


@functools.cache
def saved_model(family: str) -> str:
    """Returns a folder with the model, since a trainer loads its reference model from where the policy came from."""
    build(family).save_pretrained(folder := f"{_SCRATCH.name}/{family}")
    return folder


def _settings(changes: dict[str, Any]) -> dict[str, Any]:
    settings = {each.name: each.default for each in dataclasses.fields(GRPOConfig) if each.name in _LEFT_TO_TRL}
    settings |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "max_completion_length": 7}
    return settings | {"gradient_checkpointing": False} | changes


def arguments(**changes: Any) -> Any:
    return arguments_for(Plan("", "ssss", settings=_settings(changes)), _OUTPUT)


class WrittenStep(transformers.TrainerCallback):
    """A plan's trainer and its record, for a caller that edits the trainer or drives it by itself."""

    def __init__(
        self,
        family: str,
        data: Any = None,
        *,
        shown: Any = None,
        adapters: str | None = None,
        model: Module | None = None,
        stops: Sequence[int] = (),
        **options: Any,
    ) -> None:
        """`options` are fields of `Plan`, and arguments of `GRPOConfig`. `adapters` is "text" or "all".

        The reference has the family's plain model, and the images of the rows `shown`, which are by default `data`.
        """
        data = dataset() if data is None else data
        fields = {each.name: options.pop(each.name) for each in dataclasses.fields(Plan) if each.name in options}
        self.plan = Plan(
            family,
            "s" * len(data),
            is_lora=bool(adapters),
            adapts_the_tower=adapters == "all",
            settings=_settings(options),
            maker=lambda: (build(family).eval(), processor(family)),
            spelling=_SPELLING,
            dataset=data,
            **fields,
        )
        self._shown = data if shown is None else shown
        model = build(family) if model is None else model
        model.generation_config.eos_token_id = list(stops) or EOS
        if options.get("beta") and not adapters:
            model.config._name_or_path = model.config._name_or_path or saved_model(family)
            model.config.architectures = [type(model).__name__]
        self.trainer = trainer_for(self.plan, model, processor(family), _OUTPUT)
        self.seen = StepRecorder(self.plan, self.trainer, model).seen
        self.batch: dict[str, Any] = {}
        """The last rollout's."""
        self.gradients: list[Tensor] = []
        """Each optimizer step's, as one vector."""
        run_around(self.trainer, "_generate_and_score_completions", self._keep_the_batch)
        self.trainer.add_callback(self)

    def _keep_the_batch(self, stock: Callable[..., dict[str, Any]], *args: object) -> object:
        self.batch = stock(*args)
        return self.batch

    def on_pre_optimizer_step(self, *_: object, model: Module, **__: object) -> None:
        self.gradients.append(gradients(model))

    def run(self) -> "WrittenStep":
        with contextlib.redirect_stdout(io.StringIO()), needing_a_kernel():
            self.trainer.train()
        return self

    def reference(self) -> Reference:
        images = [[row["image"]] if row.get("image") else row.get("images") or [] for row in self._shown]
        return Reference(dataclasses.replace(self.plan, images=images))

    def completion(self, draw: int) -> list[int]:
        """Returns a draw's ids up to their end, which a mask of truncated completions would hide."""
        ids = self.batch["completion_ids"][list(self.seen.rows).index(draw)].tolist()
        ids = ids[: self.trainer.args.max_completion_length]
        return ids[: ids.index(EOS) + 1] if EOS in ids else ids

    def error_of(self, *records: dict[int, Tensor]) -> float:
        """Returns how far these recorded log-probs are from those of each sample alone."""
        reference = self.reference()
        with torch.no_grad():
            right = {draw: reference.logps_of(row, self.completion(draw)) for draw, row in self.seen.rows.items()}
        return max(gap(record[draw][: len(logps)], logps) for draw, logps in right.items() for record in records)

    def loss_error(self, with_rollout: bool = False) -> float:
        return self.error_of(self.seen.loss, self.seen.rollout) if with_rollout else self.error_of(self.seen.loss)


def loss_error(family: str, counts: Sequence[int | None] = (1, 1, 1, 1), micro_batch: int = 8) -> float:
    sizes: dict[str, Any] = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": 8 // micro_batch,
    }
    return WrittenStep(family, dataset(counts), **sizes).run().loss_error()


def right_or_refused(step: WrittenStep, *words: str) -> float:
    try:
        step.run()
    except ValueError as error:
        if all(word in str(error) for word in words):
            return 0
        raise
    return step.loss_error()
