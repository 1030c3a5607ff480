"""SFT on images of coloured shapes, and then GRPO from that checkpoint. `verify` checks the first step of each.

    python sft_then_grpo.py [--model ID_OR_FOLDER] [--output FOLDER]

It needs TRL 0.22 or later, and uses a GPU when there is one.
"""

import vlfix

vlfix.apply()

import argparse
import itertools
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

HAS_GPU = torch.cuda.is_available()
IN_BF16 = HAS_GPU and torch.cuda.is_bf16_supported()
SETTINGS: dict[str, Any] = {
    "gradient_checkpointing": True,
    "bf16": IN_BF16,
    "use_cpu": not HAS_GPU,
    "logging_steps": 1,
    "disable_tqdm": True,
    "save_strategy": "no",
    "report_to": "none",
}


def make_rows(folder: Path) -> Dataset:
    """Each image lies inside its message, as a path."""
    rows = []
    for colour, shape in itertools.product(("red", "blue", "green"), ("circle", "square")):
        image, path = Image.new("RGB", (256, 256), "white"), folder / f"{colour}_{shape}.png"
        pen = ImageDraw.Draw(image)
        (pen.ellipse if shape == "circle" else pen.rectangle)((48, 48, 208, 208), fill=colour)
        image.save(path)
        question = [{"type": "image", "path": str(path)}, {"type": "text", "text": "What is in this picture?"}]
        answer = f"colour={colour} shape={shape}"
        completion = [{"role": "assistant", "content": [{"type": "text", "text": answer}]}]
        rows.append({"prompt": [{"role": "user", "content": question}], "completion": completion, "answer": answer})
    return Dataset.from_list(rows)


def load(name: str) -> dict[str, Any]:
    processor = AutoProcessor.from_pretrained(name)
    processor.image_processor.do_image_splitting = False  # SmolVLM would cut each image into 17 tiles
    model = AutoModelForImageTextToText.from_pretrained(name, torch_dtype=torch.bfloat16 if IN_BF16 else torch.float32)
    adapters = LoraConfig(r=8, lora_alpha=32, target_modules=r"(?!.*(vision|visual)).*\.(q|v)_proj")
    return {"model": model, "processing_class": processor, "peft_config": adapters}


def fine_tune(name: str, rows: Dataset, folder: Path) -> None:
    sizes = {"max_steps": 6, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    settings = SFTConfig(str(folder), learning_rate=2e-3, max_length=None, **sizes, **SETTINGS)
    trainer = SFTTrainer(args=settings, train_dataset=rows, **load(name))
    vlfix.verify(trainer)
    trainer.train()
    trainer.model.merge_and_unload().save_pretrained(folder)
    trainer.processing_class.save_pretrained(folder)


def right_words(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    """A point for each word of the answer, less a little for length."""
    rewards = []
    for completion, words in zip(completions, answer, strict=True):
        text = completion[0]["content"].strip()
        rewards.append(sum(word in text for word in words.split()) - len(text) / 200)
        print(f"  {words:26} reward {rewards[-1]:5.2f}  {text!r}", flush=True)
    return rewards


def reinforce(checkpoint: Path, rows: Dataset, folder: Path) -> None:
    sizes = {"max_steps": 2, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 16}
    no_limit = {"max_prompt_length": None} if hasattr(GRPOConfig, "max_prompt_length") else {}
    settings = GRPOConfig(str(folder), learning_rate=1e-4, **sizes, **no_limit, **SETTINGS)
    prompts = rows.remove_columns("completion")
    trainer = GRPOTrainer(reward_funcs=right_words, args=settings, train_dataset=prompts, **load(str(checkpoint)))
    vlfix.verify(trainer)
    trainer.train()
    trainer.save_model()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--output", type=Path, default=Path("shapes"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    rows = make_rows(options.output)
    fine_tune(options.model, rows, options.output / "sft")
    reinforce(options.output / "sft", rows, options.output / "grpo")
    print(f"The adapter is in {options.output / 'grpo'}, and belongs on the model in {options.output / 'sft'}.")


if __name__ == "__main__":
    main()
