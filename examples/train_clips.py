"""GRPO on video files of a moving ball. `verify` checks the first step.

    python train_clips.py [--model ID_OR_FOLDER] [--output FOLDER]

It needs transformers 4.56 or later, av to write the clips and torchcodec to read them. It uses a GPU when there is one.
"""

import vlfix

vlfix.apply()

import argparse
from pathlib import Path

import av
import torch
from datasets import Dataset, Video
from peft import LoraConfig
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import GRPOConfig, GRPOTrainer

SECONDS, FRAMES_A_SECOND = 3, 12


def write_clip(path: Path, colour: str) -> str:
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=FRAMES_A_SECOND, width=320, height=240)
        for left in range(0, 6 * SECONDS * FRAMES_A_SECOND, 6):
            frame = Image.new("RGB", (320, 240), "white")
            ImageDraw.Draw(frame).ellipse((left, 70, left + 100, 170), fill=colour)
            file.mux(stream.encode(av.VideoFrame.from_image(frame)))
        file.mux(stream.encode())
    return str(path)


def make_rows(folder: Path) -> Dataset:
    """The part marks the video's place, and says how many frames to take. The column holds the file."""
    question = [{"type": "video", "num_frames": 2}, {"type": "text", "text": "What colour is the ball?"}]
    rows = [
        {
            "prompt": [{"role": "user", "content": question}],
            "video": write_clip(folder / f"{colour}.mp4", colour),
            "colour": colour,
        }
        for colour in ("red", "blue", "green")
    ]
    return Dataset.from_list(rows).cast_column("video", Video())


def names_the_colour(completions: list[list[dict[str, str]]], colour: list[str], **_: object) -> list[float]:
    """A point for the colour, less a little for length."""
    rewards = []
    for completion, right in zip(completions, colour, strict=True):
        text = completion[0]["content"].strip()
        rewards.append((right in text.lower()) - len(text) / 200)
        print(f"  {right:6} reward {rewards[-1]:5.2f}  {text!r}", flush=True)
    return rewards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--output", type=Path, default=Path("clips"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    has_gpu = torch.cuda.is_available()
    in_bf16 = has_gpu and torch.cuda.is_bf16_supported()
    settings = GRPOConfig(
        str(options.output),
        max_steps=2,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=12,
        learning_rate=1e-4,
        gradient_checkpointing=True,
        bf16=in_bf16,
        use_cpu=not has_gpu,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
        **({"max_prompt_length": None} if hasattr(GRPOConfig, "max_prompt_length") else {}),
    )
    trainer = GRPOTrainer(
        model=AutoModelForImageTextToText.from_pretrained(
            options.model, dtype=torch.bfloat16 if in_bf16 else torch.float32
        ),
        processing_class=AutoProcessor.from_pretrained(options.model),
        peft_config=LoraConfig(r=8, target_modules=r"(?!.*(vision|visual)).*\.(q|v)_proj"),
        reward_funcs=names_the_colour,
        args=settings,
        train_dataset=make_rows(options.output),
    )
    vlfix.verify(trainer)
    trainer.train()
    trainer.save_model()
    print(f"The adapter is in {options.output}.")


if __name__ == "__main__":
    main()
