"""Reads the names of a checkpoint's weights, without loading them, and says which of them mean the same."""

import json
from pathlib import Path


def saved_keys(folder: Path) -> set[str] | None:
    import safetensors
    import torch

    if (path := folder / "model.safetensors").exists():
        with safetensors.safe_open(path, "pt") as file:
            return set(file.keys())
    if (path := folder / "pytorch_model.bin").exists():
        return set(torch.load(path, map_location="meta", weights_only=True))
    indexes = [folder / f"{name}.index.json" for name in ("model.safetensors", "pytorch_model.bin")]
    return next((set(json.loads(path.read_bytes())["weight_map"]) for path in indexes if path.exists()), None)


def without_containers(name: str) -> tuple[str, ...]:
    """Returns a weight's name without the containers that releases have added, dropped or swapped."""
    return tuple(part for part in name.split(".") if part not in ("model", "language_model", "vision_model"))
