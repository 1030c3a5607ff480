"""Reads a model's config and processor from a folder or the hub. It never reads a weight."""

import contextlib
import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from vlfix._lab import shrinking
from vlfix._seams.subject import Subject
from vlfix._seams.upstream import Config

_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForVision2Seq", "AutoModelForCausalLM")


class NoModel(Exception):
    """Its text names the cause and the remedy."""


def brief(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


@dataclass(frozen=True)
class Saved:
    """What a checkpoint's small files hold."""

    source: str
    trusts_code: bool
    settings: dict[str, Any]
    config: Config

    def build(self, config: Config) -> Any:
        """Returns a model with new weights."""
        errors = []
        for auto in filter(None, (getattr(transformers, name, None) for name in _AUTO_CLASSES)):
            try:
                model = auto.from_config(copy.deepcopy(config), trust_remote_code=self.trusts_code)
            except Exception as error:
                errors.append(error)
                continue
            with contextlib.suppress(OSError):  # it has no such file
                model.generation_config = transformers.GenerationConfig.from_pretrained(self.source)
            return model
        if telling := [error for error in errors if "Unrecognized configuration class" not in str(error)]:
            raise NoModel(f"{self.source} cannot be built on this stack: {brief(telling[0])}")
        raise NoModel(
            f"{self.source} is a {config.model_type} model, which writes no text. Name a language model or a VLM."
        )

    def processor(self) -> Any:
        try:
            return transformers.AutoProcessor.from_pretrained(self.source, trust_remote_code=self.trusts_code)
        except Exception as error:
            raise NoModel(f"the processor of {self.source} cannot be loaded: {brief(error)}") from error


def _folder_or_id(given: str) -> str:
    path = Path(given).expanduser()
    if path.is_file() and path.name == "config.json":
        return str(path.parent)
    if path.is_dir() and not (path / "config.json").exists():
        is_adapter = (path / "adapter_config.json").exists()
        remedy = "It holds an adapter: name its base model" if is_adapter else "Name the folder of a saved model"
        raise NoModel(f"{given} has no config.json. {remedy}.")
    if not path.is_dir() and (path.exists() or given.startswith((".", "/", "~")) or given.count("/") > 1 or not given):
        raise NoModel(f"{given!r} is no folder. Name the folder of a saved model, or its id on the hub.")
    return str(path) if path.is_dir() else given


def read(given: str, trusts_code: bool) -> Saved:
    source = _folder_or_id(given)
    try:
        settings = transformers.PretrainedConfig.get_config_dict(source)[0]
    except Exception as error:
        raise NoModel(f"no model config can be read from {given}. Check the path or the id. {brief(error)}") from error
    if (family := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        if not settings.get("auto_map"):
            raise NoModel(
                f"transformers {transformers.__version__} has no model of the type {family!r}. "
                "Upgrade it, or check the model's config.json."
            )
        if not trusts_code:
            raise NoModel(f"{given} comes with code of its own. Read it, and then pass --trust-remote-code.")
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trusts_code)
    except Exception as error:
        raise NoModel(f"the config of {given} cannot be loaded on this stack: {brief(error)}") from error
    return Saved(source, trusts_code, settings, config)


def subject_of(saved: Saved) -> tuple[Subject, str | None]:
    """Returns the subject, with a remark where its own processor could not be had."""
    with torch.device("meta"):
        model = saved.build(saved.config)
    processor, remark = None, "the folder has no image processor"
    try:
        processor = saved.processor()
    except NoModel as problem:
        remark = str(problem)
    subject = Subject(model, processor, getattr(processor, "tokenizer", processor), saved.settings)
    if not subject.sees_images() or hasattr(processor, "image_processor"):
        return subject, None
    try:
        usual = shrinking.tiny(saved.config.model_type)[1]
    except Exception:
        return Subject(
            model, None, None, saved.settings
        ), f"Faults that depend on the processor are listed in case: {remark}"
    return Subject(model, usual, None, saved.settings), f"Its family's usual processor stands in: {remark}"
