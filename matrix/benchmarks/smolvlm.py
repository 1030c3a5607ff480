"""The real SmolVLM-256M, and an image to show it."""

from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import GRPOTrainer

from vlfix._lab.steps.written import arguments

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is in this picture?"


def red_circle() -> Any:
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), fill="red")
    return image


def load(dtype: Any = torch.float32) -> tuple[Any, Any]:
    processor = AutoProcessor.from_pretrained(NAME)
    processor.image_processor.do_image_splitting = False
    return AutoModelForImageTextToText.from_pretrained(NAME, torch_dtype=dtype), processor


def prompt(processor: Any) -> dict[str, Any]:
    turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(turn, add_generation_prompt=True)
    return dict(processor(text=[text], images=[[red_circle()]], return_tensors="pt"))


def adapters() -> Any:
    return LoraConfig(r=8, target_modules=r".*text_model.*\.(q|v)_proj")


def trainer(with_adapters: bool, dtype: Any = torch.float32, tiles_across: Any = 1, **own: Any) -> Any:
    model, processor = load(dtype)
    image = red_circle()
    if tiles_across > 1:
        image = image.resize((256 * tiles_across, 256))
        tiler = processor.image_processor
        tiler.do_image_splitting, tiler.size = True, type(tiler.size)(longest_edge=512 * tiles_across)
    rows = [{"prompt": [{"role": "user", "content": QUESTION}], "image": image}]
    settings = {
        "per_device_train_batch_size": 2,
        "max_completion_length": 16,
        "generation_kwargs": {"min_new_tokens": 16},
    }
    return GRPOTrainer(
        model=model,
        reward_funcs=lambda completions, **_: list(map(float, range(len(completions)))),
        args=arguments(**settings | own),
        train_dataset=Dataset.from_list(rows),
        processing_class=processor,
        peft_config=adapters() if with_adapters else None,
    )
