"""The results of one machine and stack. They are printed and saved as they come."""

import json
import threading
from pathlib import Path
from typing import Any

from vlfix import __version__
from vlfix._engine import stack
from vlfix._lab.doctor import hardware
from vlfix._lab.verdicts import NOT_RUN

from .stages import stages

_PACKAGES = ("transformers", "trl", "torch", "peft", "accelerate", "deepspeed", "liger_kernel", "flash_attn", "vllm")


class Record:
    """It starts with every check not run, or with what earlier stages have saved for this hardware and code."""

    def __init__(self, folder: Path, device: str, code: str) -> None:
        versions = {package: version for package in _PACKAGES if (version := stack.version_of(package))}
        self.path = folder / f"{device}_transformers-{versions.get('transformers')}_trl-{versions.get('trl')}.json"
        self._source = {"hardware": hardware(), "vlfix": __version__, "code": code, "versions": versions}
        unmade = {"verdict": NOT_RUN, "detail": "it has not been started"}
        self.stages: dict[str, dict[str, Any]] = {
            stage: {check.name: unmade for check in checks} for stage, checks in stages().items()
        }
        if self.path.exists():
            if (earlier := json.loads(self.path.read_text())).items() >= self._source.items():
                self.stages = earlier["stages"]
            else:
                self.path.rename(self.path.with_suffix(f".{int(self.path.stat().st_mtime)}.json"))
        self._lock = threading.Lock()

    def add(self, stage: str, name: str, entry: dict[str, Any]) -> None:
        figure = f" ({entry['distance']:.2g})" if entry.get("distance") else ""
        stock = f"; on stock: {entry['stock']}" if entry.get("stock", NOT_RUN) != NOT_RUN else ""
        remarks = " ".join([*entry.get("failing", [])[:1], entry.get("detail", "")]).strip()
        with self._lock:
            print(f"{stage}: {name}: {entry['verdict']}{figure}{stock}{f': {remarks}' * bool(remarks)}", flush=True)
            self.stages[stage][name] = entry
            draft = self.path.with_suffix(".draft")
            draft.write_text(json.dumps(self._source | {"stages": self.stages}, indent=1) + "\n")
            draft.replace(self.path)
