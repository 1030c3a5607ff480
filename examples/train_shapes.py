"""GRPO on images of coloured shapes, with a stock GRPOTrainer and checkpointing on.

    python train_shapes.py [--model ID_OR_FOLDER] [--steps 2]

It uses a GPU when there is one. Set VLFIX=0 to see the same script on the stock libraries.
"""

import vlfix

vlfix.apply()

import argparse
import itertools
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import GRPOConfig, GRPOTrainer

COLOURS = ("red", "blue", "green")
SHAPES = ("circle", "square")


def draw(colour: str, shape: str) -> Image.Image:
    image = Image.new("RGB", (256, 256), "white")
    pen = ImageDraw.Draw(image)
    (pen.ellipse if shape == "circle" else pen.rectangle)((48, 48, 208, 208), fill=colour)
    return image


def names_the_shape(
    completions: list[list[dict[str, str]]], colour: list[str], shape: list[str], **_: object
) -> list[float]:
    """A point each for the colour and the shape, less a little for length."""
    rewards = []
    for completion, *words in zip(completions, colour, shape, strict=True):
        text = completion[0]["content"].strip()
        rewards.append(sum(word in text.lower() for word in words) - len(text) / 200)
        print(f"  {' '.join(words):13} reward {rewards[-1]:5.2f}  {text!r}", flush=True)
    return rewards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    in_bf16 = has_gpu and torch.cuda.is_bf16_supported()
    model = AutoModelForImageTextToText.from_pretrained(
        options.model, torch_dtype=torch.bfloat16 if in_bf16 else torch.float32
    )
    processor = AutoProcessor.from_pretrained(options.model)
    processor.image_processor.do_image_splitting = False  # SmolVLM would cut each image into 17 tiles

    prompt = [{"role": "user", "content": "Describe the shape in this picture and its colour."}]
    rows = [
        {"prompt": prompt, "image": draw(colour, shape), "colour": colour, "shape": shape}
        for colour, shape in itertools.product(COLOURS, SHAPES)
    ]
    no_limit = {"max_prompt_length": None} if hasattr(GRPOConfig, "max_prompt_length") else {}
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            output_dir=folder,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": False},
            max_steps=options.steps,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=20,
            temperature=0.7,
            learning_rate=1e-4,
            bf16=in_bf16,
            use_cpu=not has_gpu,
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
            **no_limit,
        )
        trainer = GRPOTrainer(
            model=model,
            reward_funcs=names_the_shape,
            args=settings,
            train_dataset=Dataset.from_list(rows),
            processing_class=processor,
            peft_config=LoraConfig(r=8, target_modules=r"(?!.*(vision|visual)).*\.(q|v)_proj"),
        )
        trainer.train()
    print(f"Took {trainer.state.global_step} optimizer steps.")


if __name__ == "__main__":
    main()
