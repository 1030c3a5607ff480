"""`make test-gpu`: the probes, and GRPO runs in bf16 with checkpointing, in the environment that is already there."""

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import time
from typing import Any

import vlfix

ZERO_3 = {
    "zero_optimization": {"stage": 3},
    "bf16": {"enabled": True},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
}
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def train(attention: str, on_gpu: bool, deepspeed: dict[str, Any] | None = None) -> str:
    """Two steps, of which `verify` checks the first. Raises on a failure."""
    import torch

    from vlfix._lab.models import Hardware, build
    from vlfix._lab.training import RecordingTrainer, arguments

    Hardware.device = "cuda" if on_gpu else "cpu"
    vlfix.apply(strict=True)
    settings: dict[str, Any] = {"bf16": True, "gradient_checkpointing": True, "max_steps": 2, "learning_rate": 1e-3}
    settings |= {"per_device_train_batch_size": 4}
    settings |= {"deepspeed": deepspeed, "use_cpu": False} if deepspeed else {}
    with tempfile.TemporaryDirectory() as folder:
        (source := build("qwen2_5_vl")).save_pretrained(folder)
        made_first = arguments(**settings)  # while these live, ZeRO-3's models are built under `zero.Init`
        model = type(source).from_pretrained(folder, torch_dtype=torch.bfloat16, attn_implementation=attention)
    if made_first.deepspeed and not all(hasattr(weight, "ds_id") for weight in model.parameters()):
        raise RuntimeError("the model was not built under zero.Init")
    trainer = RecordingTrainer("qwen2_5_vl", model=model, scripted=False, **settings)
    verification = vlfix.verify(trainer)
    trainer.run()
    if unchecked := [
        name for name in ("rollout", "alone", "image", "rotary") if verification[name].verdict != "passed"
    ]:
        raise RuntimeError(f"verify could not check {', '.join(unchecked)}")
    return f"passed; rollout and loss differ by {verification['rollout'].figure:.2g}"


def _sample_with_vllm() -> float:
    from vlfix._lab.steps.plan import Plan
    from vlfix._lab.vllm_runs import vllm_trainer, worst_gap

    settings = {"max_steps": 2, "learning_rate": 1e-2, "vllm_gpu_memory_utilization": 0.1}
    return worst_gap(vllm_trainer(Plan("qwen2_5_vl", ["sw", "-"], settings=settings)))


def _check_vllm(on_gpu: bool) -> int:
    if not all(map(importlib.util.find_spec, ("trl", "vllm"))):
        print("GRPO with vLLM: not run; it needs trl and vllm")
        return 0
    from vlfix._lab.models import Hardware
    from vlfix._lab.ranks import in_a_process

    Hardware.device = "cuda" if on_gpu else "cpu"
    vlfix.apply(strict=True)
    try:
        gap = in_a_process(_sample_with_vllm)
    except Exception as error:
        print(f"GRPO with vLLM: FAILED: {type(error).__name__}: {error}")
        return 1
    is_right = gap < (0.03 if on_gpu else 1e-4)  # a GPU's kernels may use TF32
    print(f"GRPO with vLLM: {'passed' if is_right else 'FAILED'}; vLLM and the loss differ by {gap:.2g}", flush=True)
    return int(not is_right)


def _as_the_only_rank() -> None:
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = str(spare.getsockname()[1])
    os.environ.update(zip(_RANK_VARIABLES, ("0", "0", "1", "127.0.0.1", port), strict=True))


def _probe(deadline: float) -> int:
    """Last, and within the time limit: the runs above are what only a GPU can show."""
    command = [sys.executable, "-m", "vlfix", "doctor"]
    variables = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
    variables = {name: value for name, value in variables.items() if not name.startswith("ACCELERATE_")}
    try:
        return subprocess.run(command, env=variables, timeout=deadline - time.monotonic()).returncode
    except subprocess.TimeoutExpired:
        print("The probes: FAILED to finish within the ten minutes. Run `vlfix doctor` by itself.")
        return 1


def main(device: str = "cuda") -> int:
    deadline = time.monotonic() + 570
    os.environ.update(HF_HUB_OFFLINE="1", **({"CUDA_VISIBLE_DEVICES": "-1"} if device == "cpu" else {}))
    on_gpu = bool(importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available())
    if not on_gpu and device != "cpu":
        print("The GPU tests did not run: torch sees no GPU here. `make test-gpu DEVICE=cpu` runs the same code.")
        return 2
    status = _check_vllm(on_gpu)
    runs = {"sdpa": ("sdpa", None), "flash_attn": ("flash_attention_2", None), "deepspeed": ("sdpa", ZERO_3)}
    for name, (attention, deepspeed) in runs.items():
        missing = [package for package in {"trl", name} - {"sdpa"} if not importlib.util.find_spec(package)]
        if missing or (name != "sdpa" and not on_gpu):
            print(f"GRPO with {name}: not run; it needs {' and '.join(missing) or 'a GPU'}")
            continue
        if deepspeed:
            _as_the_only_rank()
        try:
            print(f"GRPO with {name}: {train(attention, on_gpu, deepspeed)}", flush=True)
        except Exception as error:
            print(f"GRPO with {name}: FAILED: {type(error).__name__}: {error}")
            status = 1
    return _probe(deadline) or status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
