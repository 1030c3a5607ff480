"""One record for each model family. A module in this folder that lists `FAMILIES` adds them to the probes."""

import copy
import importlib
import pkgutil
from typing import Any

import transformers

from vlfix._lab.families.parts import Family, Trait

_modules = [importlib.import_module(each.name) for each in pkgutil.iter_modules(__path__, f"{__name__}.")]
RECORDS: dict[str, Family] = {each.name: each for module in _modules for each in getattr(module, "FAMILIES", ())}


def having(trait: Trait) -> tuple[str, ...]:
    return tuple(name for name, family in RECORDS.items() if trait in family.traits)


M_ROPE, TILED, MAIN, TRAINED = having("m-rope"), having("tiled"), having("main"), having("trained")


def has_trait(family: str, trait: Trait) -> bool:
    return family in RECORDS and trait in RECORDS[family].traits


def present(*families: str) -> list[str]:
    """Returns those of the families that this release has."""
    return [family for family in families if hasattr(transformers.models, family)]


def part(family: str, suffix: str) -> Any:
    return RECORDS[family].part(suffix)


def config(family: str) -> Any:
    return part(family, "Config")(**copy.deepcopy(RECORDS[family].settings))  # configs edit their arguments


def processor(family: str) -> Any:
    if (make := RECORDS[family].processor) is None:
        raise ValueError(f"the record of {family} has no processor")
    return make(RECORDS[family])
