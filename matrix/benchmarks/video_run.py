"""One measured run on video files, with whichever vlfix is on the path. It prints its figures as its last line."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from transformers import video_processing_utils

import vlfix
from vlfix._lab.shrinking import tiny

_REAL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def _model_and_processor(is_real: bool) -> tuple[Any, Any]:
    if not is_real:
        return tiny("qwen2_5_vl")
    model = transformers.AutoModelForImageTextToText.from_pretrained(_REAL, dtype=torch.float32)
    return model, transformers.AutoProcessor.from_pretrained(_REAL)


def measure(paths: list[str], is_real: bool, generations: int, frames: int, steps: int) -> dict[str, Any]:
    vlfix.apply()
    figures: dict[str, Any] = {"decoding": 0.0, "resident": []}
    stock = video_processing_utils.load_video

    def timed(*args: Any, **kwargs: Any) -> Any:
        start, result = time.perf_counter(), stock(*args, **kwargs)
        figures["decoding"] += time.perf_counter() - start
        return result

    class Gauge(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            figures["resident"].append(int(Path("/proc/self/statm").read_text().split()[1]))

    video_processing_utils.load_video = timed
    model, processor = _model_and_processor(is_real)
    processor.video_processor.num_frames, processor.video_processor.do_sample_frames = frames, True
    asked = [[{"type": "video", "video": path}, {"type": "text", "text": "What moves?"}] for path in paths]
    rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": parts}]} for parts in asked])
    sizes = {"per_device_train_batch_size": generations, "num_generations": generations, "max_completion_length": 4}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.GRPOTrainer(
            model,
            lambda prompts, **_: list(map(float, range(len(prompts)))),
            trl.GRPOConfig(folder, max_steps=steps, **sizes, **quiet),
            rows,
            processing_class=processor,
            peft_config=peft.LoraConfig(r=8, target_modules=r"(?!.*(vision|visual)).*\.(q|v)_proj"),
            callbacks=[Gauge()],
        )
        start = time.perf_counter()
        trainer.train()
    return figures | {
        "seconds": time.perf_counter() - start,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }


if __name__ == "__main__":
    print("\n" + json.dumps(measure(**json.loads(sys.argv[1]))))
