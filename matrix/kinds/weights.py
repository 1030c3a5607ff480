"""A family with the same weights on every minor release. Each figure must be that of its first release, with vlfix."""

import hashlib
import inspect
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file

import vlfix
from vlfix._lab.case import Batch, as_distance
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.cases import CASES, FAULTS_OF_ONE_SAMPLE, attempted, brief, judged, keep_only, side_by_side
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import Recorded
from vlfix._lab.verdicts import CRASH, HARMED, RIGHT, WRONG
from vlfix._seams.upstream import Module, Tensor

from ..cells import PATCHED, SIDES, STOCK, Cell, Stopwatch
from ..shelf import shelf_of
from ..stacks import release
from . import checkpoints, probes

_RELEASE = release(transformers.__version__)
_SCORED = len(checkpoints.ANSWER)
_SAVED = {"weights": "model.safetensors", "adapter": "adapter_model.safetensors"}
_SAME_FIGURE = 1e-3
_JUDGED_BY = {"saved weights": "log probs", "load adapter": "saved adapters"}
"""Another way of loading must give the same log-probs."""
_IN_THE_REFERENCE = ("image-positions", "missing-token-types", "missing-pad-id", "merger-blocks")
"""Some releases need these even for one sample. The other figures judge them."""
warm_up = probes.warm_up


def process_of(_: str) -> None:
    return None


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
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder or self._first / "weights").float()
        for weight in model.parameters():  # on a CPU they may stay mapped, at offsets that `grouped_mm` refuses
            weight.data = weight.data.clone()
        return model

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

    def figures(self) -> dict[str, tuple[list[float] | str, float]]:
        """Returns each figure or its error, and its seconds."""
        tasks = (self.pixels, self.log_probs, self.gradient, self.saved_weights, self.saved_adapters, self.load_adapter)
        watch = Stopwatch()
        return {task.__name__.replace("_", " "): (_attempted(task), watch.lap()) for task in tasks}

    def saved_names(self) -> dict[str, str]:
        saved = [kind for kind, name in _SAVED.items() if (self._scratch / kind / name).exists()]
        return {kind: _names_in(self._scratch / kind, kind) for kind in saved}

    def shelve(self, names: dict[str, str]) -> None:
        for kind, saved in names.items():
            if all(_names_in(folder, kind) != saved for folder in self._folders(kind)[:-1]):
                shutil.copytree(
                    self._scratch / kind, self._shelf / f"{kind} {transformers.__version__}", dirs_exist_ok=True
                )


def _attempted(task: Callable[[], Tensor]) -> list[float] | str:
    torch.manual_seed(0)  # for weights that load at random
    try:
        return task().tolist()
    except Exception as error:
        return brief(error)


def against_the_first(name: str, side: str, found: list[float] | str, seconds: float, right: dict[str, Any]) -> Cell:
    """`right` holds the first patched value of each figure, and gains this one if it has none."""
    if isinstance(found, str):
        return Cell(name, side, CRASH, found, seconds=seconds)
    pairs = zip(found, right.setdefault(_JUDGED_BY.get(name, name), found), strict=True)
    gap = max(as_distance(abs(one - other)) for one, other in pairs)
    is_right = gap < _SAME_FIGURE
    return Cell(name, side, RIGHT if is_right else WRONG, "" if is_right else f"off by {gap:.1g}", seconds=seconds)


def _of_a_step(family: str, right: dict[str, Any]) -> Iterator[Cell]:
    """The census's step with unequal images is judged within the release, and its advantages across releases."""
    plan, steps, watch = Plan(family, **CASES["unequal images"]), {}, Stopwatch()
    vlfix.undo()
    steps[STOCK] = attempted(plan)
    vlfix.apply(strict=True)
    steps[PATCHED] = attempted(plan)
    keep_only([*_IN_THE_REFERENCE, *(fault for fault, names in FAULTS_OF_ONE_SAMPLE.items() if family in names)])
    stock, patched = judged(plan, list(steps.values()))
    advantages = {
        side: against_the_first("advantages", side, list(step.advantages.values()), 0, right)
        for side, step in reversed(steps.items())
        if isinstance(step, Recorded)
    }
    # The step's judge takes the advantages as they come, so stock is right only if those are too.
    is_harmed = not side_by_side(stock, patched).get("same bits", True) and advantages[STOCK].verdict == RIGHT
    seconds = watch.lap() / 2
    yield Cell("a GRPO step", STOCK, stock.verdict, stock.detail, seconds=seconds)
    yield Cell("a GRPO step", PATCHED, HARMED if is_harmed else patched.verdict, patched.detail, seconds=seconds)
    yield from advantages.values()


def _of_the_checkpoint(shelf: Path, right: dict[str, Any]) -> Iterator[Cell]:
    figures, names = {}, {}
    for side in SIDES:
        vlfix.apply(strict=True) if side == PATCHED else vlfix.undo()
        with tempfile.TemporaryDirectory() as scratch:
            loads = _Side(shelf, Path(scratch))
            figures[side], names[side] = loads.figures(), loads.saved_names()
            loads.shelve(names[side] if side == PATCHED else {})
    for side in (PATCHED, STOCK):
        yield from (against_the_first(name, side, *found, right) for name, found in figures[side].items())
    # Other names are what that fix is for, and each later release must load them.
    keeps_the_names = names[STOCK].items() <= names[PATCHED].items() or vlfix.status()["misread-weights"].acted
    yield Cell("saved names", PATCHED, RIGHT if keeps_the_names else HARMED, facts=names[PATCHED])


def cells(family: str, _: Sequence[str]) -> Iterator[Cell]:
    shelf = shelf_of(family)
    vlfix.undo()
    if not (shelf / "first/batch.safetensors").exists():
        checkpoints.make(family, shelf / "first")
    right = json.loads((shelf / "right.json").read_text()) if (shelf / "right.json").exists() else {}
    yield from _of_the_checkpoint(shelf, right)
    yield from _of_a_step(family, right) if has_trl(">=0.20") else ()
    (shelf / "right.json").write_text(json.dumps(right))
    (shelf / transformers.__version__).touch()
