"""`make test-gpu`: the probes, and GRPO runs in bf16 with checkpointing, in the environment that is already there."""

import importlib.util
import os
import socket
import subprocess
import sys
from typing import Any

import vlfix

ZERO_3 = {
    "zero_optimization": {"stage": 3},
    "bf16": {"enabled": True},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
}


def train(attention: str, on_gpu: bool, deepspeed: dict[str, Any] | None = None) -> str:
    """Two steps, of which `verify` checks the first. Raises on a failure."""
    from vlfix._lab.models import Hardware, build
    from vlfix._lab.training import RecordingTrainer

    Hardware.device = "cuda" if on_gpu else "cpu"
    vlfix.apply(strict=True)
    settings: dict[str, Any] = {"bf16": True, "gradient_checkpointing": True, "max_steps": 2, "learning_rate": 1e-3}
    settings |= {"per_device_train_batch_size": 4}
    settings |= {"deepspeed": deepspeed, "use_cpu": False} if deepspeed else {}
    trainer = RecordingTrainer(
        "qwen2_5_vl", model=build("qwen2_5_vl", attention).bfloat16(), scripted=False, **settings
    )
    verification = vlfix.verify(trainer)
    trainer.run()
    if unchecked := [
        name for name in ("rollout", "alone", "image", "rotary") if verification[name].verdict != "passed"
    ]:
        raise RuntimeError(f"verify could not check {', '.join(unchecked)}")
    return f"passed; rollout and loss differ by {verification['rollout'].figure:.2g}"


def _as_the_only_rank() -> None:
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = str(spare.getsockname()[1])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)


def main(device: str = "cuda") -> int:
    os.environ.update(HF_HUB_OFFLINE="1", **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}))
    on_gpu = bool(importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available())
    if not on_gpu and device != "cpu":
        print("The GPU tests did not run: torch sees no GPU here. `make test-gpu DEVICE=cpu` runs the same code.")
        return 2
    status = subprocess.run([sys.executable, "-m", "vlfix", "doctor"]).returncode
    runs = {"sdpa": ("sdpa", None), "flash_attn": ("flash_attention_2", None), "deepspeed": ("sdpa", ZERO_3)}
    for name, (attention, deepspeed) in runs.items():
        missing = [package for package in {"trl", name} - {"sdpa"} if not importlib.util.find_spec(package)]
        if missing or (name != "sdpa" and not on_gpu):
            print(f"GRPO with {name}: not run; it needs {' and '.join(missing) or 'a GPU'}")
            continue
        if deepspeed:
            _as_the_only_rank()
        try:
            print(f"GRPO with {name}: {train(attention, on_gpu, deepspeed)}")
        except Exception as error:
            print(f"GRPO with {name}: FAILED: {type(error).__name__}: {error}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
