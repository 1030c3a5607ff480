"""Reads a model's config and processor from a folder or the hub. It never reads a weight."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from vlfix._lab import shrinking
from vlfix._seams.subject import Subject
from vlfix._seams.upstream import Config
from vlfix._settings import nearest

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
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
            try:
                model.generation_config = transformers.GenerationConfig.from_pretrained(self.source)
            except Exception as error:
                if not isinstance(error, OSError) or (Path(self.source) / "generation_config.json").exists():
                    raise NoModel(f"the generation config of {self.source} is damaged: {brief(error)}") from error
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


def _no_folder(given: str, path: Path) -> NoModel:
    siblings = [str(each) for each in path.parent.iterdir() if each.is_dir()] if path.parent.is_dir() else []
    remedy = nearest(str(path), siblings) or " Name the folder of a saved model, or its id on the hub."
    return NoModel(f"{given!r} is no folder.{remedy}")


def _folder_or_id(given: str) -> str:
    path = Path(given.strip()).expanduser()
    if path.is_file() and any((path.parent / name).exists() for name in (_CONFIG, _ADAPTER_CONFIG)):
        return str(path.parent)
    if path.is_dir() and not any((path / name).exists() for name in (_CONFIG, _ADAPTER_CONFIG)):
        inner = sorted(path.glob("*/*config.json"), key=lambda file: (len(str(file.parent)), file.parent))
        remedy = f"Did you mean {inner[-1].parent}?" if inner else "Name the folder of a saved model."
        raise NoModel(f"{given} has no config.json. {remedy}")
    # An id on the hub is `name` or `owner/name`, and Trainer calls its folders `checkpoint-N`.
    is_a_path = given.startswith((".", "/", "~")) or len(path.parts) not in (1, 2) or path.exists()
    is_a_path |= path.name.startswith("checkpoint-") or (len(path.parts) == 2 and path.parent.is_dir())
    if is_a_path and not path.is_dir():
        raise _no_folder(given, path)
    return str(path) if path.is_dir() else given.strip().strip("/")


def _beneath_an_adapter(source: str) -> str:
    """Returns the base model of a folder that holds only an adapter, and any other source as it is."""
    if (Path(source) / _CONFIG).exists() or not (file := Path(source) / _ADAPTER_CONFIG).exists():
        return source
    try:
        return _folder_or_id(json.loads(file.read_bytes())["base_model_name_or_path"])
    except (NoModel, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f" ({error})" if isinstance(error, NoModel) else ""
        raise NoModel(
            f"{source} holds an adapter whose base model cannot be found{cause}: name its base model."
        ) from None


def read(given: str, trusts_code: bool) -> Saved:
    given = source = _beneath_an_adapter(_folder_or_id(given))
    try:
        settings = dict(transformers.PretrainedConfig.get_config_dict(source)[0])
    except Exception as error:
        raise NoModel(f"no model config can be read from {given}. Check the path or the id. {brief(error)}") from error
    if not isinstance(family := settings.get("model_type"), str) or family not in transformers.CONFIG_MAPPING:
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
