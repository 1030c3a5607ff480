"""Runs inside a stack: `python -m matrix.between.cell SHELF [FAMILY ...]`. Its last line holds the entries."""

import functools
import gc
import hashlib
import importlib
import inspect
import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file

import vlfix
from vlfix._engine.releases import matches
from vlfix._engine.stack import detect
from vlfix._lab import doctor, shrinking
from vlfix._lab.case import Batch
from vlfix._seams.upstream import Module, Tensor

from ..stacks import release
from . import checkpoints

_RELEASE = release(transformers.__version__)
_SCORED = len(checkpoints.ANSWER)
_SAVED = {"weights": "model.safetensors", "adapter": "adapter_model.safetensors"}


def _names_in(folder: Path, kind: str) -> str:
    """Returns a hash of the saved names and shapes."""
    shapes = sorted((name, *value.shape) for name, value in load_file(folder / _SAVED[kind]).items())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:6]


class _Side:
    """A family's figures, with the fixes that are in force."""

    def __init__(self, shelf: Path, scratch: Path) -> None:
        self._shelf, self._first, self._scratch = shelf, shelf / "first", scratch
        self._batch = load_file(self._first / "batch.safetensors")

    def _model(self, folder: Path | None = None) -> Module:
        return transformers.AutoModelForImageTextToText.from_pretrained(folder or self._first / "weights").float()

    def _inputs(self, model: Module) -> Batch:
        batch = dict(self._batch)
        if (
            "mm_token_type_ids"
            in inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
        ):
            batch.setdefault("mm_token_type_ids", (batch["input_ids"] == model.config.image_token_id).long())
        return batch

    def _logps(self, model: Module) -> Tensor:
        batch = self._inputs(model)
        with torch.no_grad():
            scores = model.eval()(**batch).logits[:, -_SCORED - 1 : -1].log_softmax(-1)
        return scores.gather(2, batch["input_ids"][:, -_SCORED:, None]).flatten()

    def pixels(self) -> Tensor:
        """Their cosine with the first release's, since resizing by PIL and by torchvision differs in the last bit."""
        processor = transformers.AutoImageProcessor.from_pretrained(self._first / "weights")
        found = processor(checkpoints.images(), return_tensors="pt")["pixel_values"].flatten()
        return torch.cosine_similarity(found, load_file(self._first / "pixels.safetensors")["pixels"].flatten(), 0)[
            None
        ]

    def log_probs(self) -> Tensor:
        return self._logps(self._model())

    def gradient(self) -> Tensor:
        """The loss, with the experts' if there are any, and figures that no order or name of the weights changes."""
        model, asked = self._model().train(), {}
        if hasattr(text := model.config.get_text_config(), "num_experts") and "moe" in text.model_type:
            text.router_aux_loss_coef, asked = 1.0, {"output_router_logits": True}
        model.gradient_checkpointing_enable({"use_reentrant": True})
        batch = self._inputs(model)
        labels = batch["input_ids"].clone()
        labels[:, :-_SCORED] = -100
        (loss := model(**batch, labels=labels, use_cache=False, **asked).loss).backward()
        figures = [loss.detach()]
        for is_tower in (True, False):
            own = [w for name, w in model.named_parameters() if w.grad is not None and ("vis" in name) is is_tower]
            gradient, weights = (torch.cat([getattr(w, part).flatten() for w in own]) for part in ("grad", "data"))
            figures += [gradient.norm().log(), gradient @ weights / gradient.norm()]
        return torch.stack(figures)

    def _folders(self, kind: str) -> list[Path]:
        """One for each set of names that this release or an earlier one has saved."""
        shelved = [path for path in self._shelf.glob(f"{kind} *") if release(path.name.split()[1]) < _RELEASE]
        return [self._first / kind, *sorted(shelved), self._scratch / kind]

    def _alike(self, found: list[Tensor]) -> Tensor:
        """Returns the one that is farthest from the first, so that one wrong load shows."""
        return max(found, key=lambda logps: float((logps - found[0]).abs().max().nan_to_num(1e9)))

    def saved_weights(self) -> Tensor:
        self._model().save_pretrained(self._scratch / "weights")
        return self._alike([self._logps(self._model(folder)) for folder in self._folders("weights")])

    def saved_adapters(self) -> Tensor:
        def adapted(folder: Path) -> Module:
            return peft.PeftModel.from_pretrained(self._model(), str(folder))

        adapted(self._first / "adapter").save_pretrained(self._scratch / "adapter")
        return self._alike([self._logps(adapted(folder)) for folder in self._folders("adapter")])

    def load_adapter(self) -> Tensor:
        def adapted(folder: Path) -> Module:
            (model := self._model()).load_adapter(str(folder))
            return model

        return self._alike([self._logps(adapted(folder)) for folder in self._folders("adapter")])

    def figures(self) -> dict[str, Any]:
        tasks = (self.pixels, self.log_probs, self.gradient, self.saved_weights, self.saved_adapters, self.load_adapter)
        found: dict[str, Any] = {task.__name__.replace("_", " "): _attempted(task) for task in tasks}
        saved = [kind for kind, name in _SAVED.items() if (self._scratch / kind / name).exists()]
        return found | {"names": {kind: _names_in(self._scratch / kind, kind) for kind in saved}}

    def shelve(self, names: dict[str, str]) -> None:
        for kind, own in names.items():
            if all(_names_in(folder, kind) != own for folder in self._folders(kind)[:-1]):
                shutil.copytree(
                    self._scratch / kind, self._shelf / f"{kind} {transformers.__version__}", dirs_exist_ok=True
                )


def _attempted(task: Callable[[], Tensor]) -> list[float] | str:
    torch.manual_seed(0)  # for weights that load at random
    try:
        return [round(value, 4) for value in task().tolist()]
    except Exception as error:
        return re.sub(r"(/[\w.@+ -]+){2,}", "...", f"{type(error).__name__}: {' '.join(str(error).split())}")[:160]


def examine(shelves: Path, step: Callable[[str], object] | None, family: str) -> dict[str, Any]:
    """Returns the family's entry. Its stock side holds only the figures that differ from the patched ones."""
    shelf, sides = shelves / family, {}
    if not (shelf / "first/batch.safetensors").exists():
        checkpoints.make(family, shelf / "first")
    for name in ("stock", "patched"):
        vlfix.apply(strict=True) if name == "patched" else vlfix.undo()
        with tempfile.TemporaryDirectory() as scratch:
            sides[name] = (side := _Side(shelf, Path(scratch))).figures()
            side.shelve(sides[name]["names"] if name == "patched" else {})
    sides["stock"] = {name: value for name, value in sides["stock"].items() if value != sides["patched"][name]}
    return sides | ({"step": step(family)} if step else {})


def main(shelves: str, *named: str) -> None:
    families = [name for name in named or checkpoints.OPTIONS if name in shrinking.architectures()]
    with doctor.test_bench():
        has_a_step = matches({"trl": ">=0.20"}, detect())
        step = importlib.import_module(f"{__package__}.step").grpo_step if has_a_step else None
        gc.freeze()
        with multiprocessing.get_context("fork").Pool(int(os.environ.get("JOBS", 0)) or None) as pool:
            entries = list(pool.imap(functools.partial(examine, Path(shelves), step), families))
    print("\n" + json.dumps(dict(zip(families, entries, strict=True))))


if __name__ == "__main__":
    main(*sys.argv[1:])
