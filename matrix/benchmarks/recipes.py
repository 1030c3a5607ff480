"""GRPO runs that are shaped like four public recipes. Their completions really are sampled, and end where told to."""

import copy
import math
import random
import re
import statistics
import tempfile
from dataclasses import dataclass, replace
from typing import Any

import peft
import torch
import transformers
from datasets import Dataset
from torch.utils._python_dispatch import _disable_current_modes
from trl import GRPOTrainer

from vlfix._lab.models import Hardware
from vlfix._lab.shrinking import randomise, tiny
from vlfix._lab.steps.plan import noise_image
from vlfix._lab.steps.written import arguments


@dataclass(frozen=True)
class Recipe:
    prompts: tuple[tuple[int, int], ...]
    """The tokens of each one's image and of its text."""
    completions: tuple[int, float, int]
    """The median and the sigma of their log-normal lengths, and `max_completion_length`."""
    sizes: tuple[int, int, int]
    """`num_generations`, the micro-batch, and `gradient_accumulation_steps`."""
    tied: tuple[int, ...] = ()
    """The prompts whose completions all earn the same reward."""
    loss_type: str = "dapo"
    beta: float = 0.0
    lora: str = ""
    lora_dropout: float = 0.0
    has_trls_adapters: bool = False
    """Of rank 16, and in the tower too, as TRL's example has them."""

    def lengths(self, divisor: int) -> list[int]:
        (median, sigma, most), rows = self.completions, self.sizes[0] * len(self.prompts)
        quantiles = [statistics.NormalDist(0, sigma).inv_cdf((row + 0.5) / rows) for row in range(rows)]
        random.Random(0).shuffle(quantiles)
        return [round(min(median * math.exp(each), most) / divisor) for each in quantiles]


# From TRL's grpo_vlm.py, Unsloth's Qwen2.5-VL notebook, VLM-R1's scripts and EasyR1's Geometry3K config. The lengths
# of the first's and the last's completions are assumed.
RECIPES = {
    "trl": Recipe(
        ((96, 150), (280, 130), (160, 210), (200, 170)), (250, 0.45, 1024), (8, 8, 1), (1,), lora="[qv]_proj"
    ),
    "unsloth": Recipe(
        ((324, 80), (324, 120), (324, 90), (324, 100)), (250, 0.35, 1024), (4, 1, 8), (0, 3), "dr_grpo", lora="_proj"
    ),
    "vlm_r1": Recipe(((391, 72), (345, 80)), (100, 0.25, 2048), (8, 8, 2), (1,), "grpo", beta=0.04),
    "geo3k": Recipe(((336, 100), (400, 130), (336, 90), (576, 110)), (350, 0.55, 2048), (5, 4, 5), (2,), beta=0.01),
}
WITH_DROPOUT = replace(RECIPES["trl"], lora_dropout=0.05)


def _of_any_size(processor: Any) -> Any:
    processor, images = copy.deepcopy(processor), processor.image_processor
    if getattr(images, "merge_size", None):
        limits = {"size": {"shortest_edge": 1, "longest_edge": 10**7}, "min_pixels": 1, "max_pixels": 10**7}
        processor.image_processor = type(images).from_dict(images.to_dict() | limits)
    return processor


def two_layers(family: str) -> tuple[Any, Any]:
    """Its MLPs are wide, so that the tower, the decoder and the head share the work as Qwen2.5-VL-3B's do."""
    small, processor = tiny(family)
    config = copy.deepcopy(small.config)
    text = config.get_text_config()
    sizes = {"intermediate_size": 1536, "moe_intermediate_size": 768}
    sizes |= {"vocab_size": 1024, "vocab_size_per_layer_input": 1024}
    text.update({name: size for name, size in sizes.items() if getattr(text, name, None)})
    torch.manual_seed(0)
    model = randomise(small._from_config(config).float())
    model.generation_config = small.generation_config
    return model, _of_any_size(processor)


def three_billion_weights() -> tuple[Any, Any]:
    """Qwen2.5-VL-3B's sizes."""
    text = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "vocab_size": 151936}
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "fullatt_block_indexes": [7, 15, 23, 31]}
    return _qwen_of(text, vision | {"num_heads": 16}, torch.bfloat16)


def twenty_million_weights() -> tuple[Any, Any]:
    """On one core, its steps are mostly arithmetic."""
    torch.manual_seed(0)
    text = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "vocab_size": 2048}
    vision = {"depth": 3, "hidden_size": 256, "intermediate_size": 768, "fullatt_block_indexes": [2], "num_heads": 4}
    return _qwen_of(text, vision, torch.float32)


def _qwen_of(text: dict[str, int], vision: dict[str, Any], dtype: torch.dtype) -> tuple[Any, Any]:
    """Its weights are random, since nothing may be downloaded."""
    small, processor = tiny("qwen2_5_vl")
    text = text | {"num_attention_heads": text["hidden_size"] // 128, "num_key_value_heads": 2}
    config = copy.deepcopy(small.config)
    config.text_config.update(text | {"layer_types": ["full_attention"] * text["num_hidden_layers"]})
    config.vision_config.update(vision | {"out_hidden_size": text["hidden_size"]})
    rotary = getattr(config.text_config, "rope_parameters", None) or config.text_config.rope_scaling
    rotary["mrope_section"] = [16, 24, 24]
    with torch.device(Hardware.device):
        model = small._from_config(config, torch_dtype=dtype)
    model.generation_config = small.generation_config
    return model, _of_any_size(processor)


class Run(transformers.TrainerCallback):
    """One pass over a recipe's prompts at a learning rate of 0, with every length divided by `divisor`."""

    def __init__(self, recipe: Recipe, model: Any, processor: Any, divisor: int, **settings: Any) -> None:
        self.completions: list[list[int]] = []
        self.gradients: list[Any] = []
        self.at_each_token = lambda: None
        self._recipe, self.lengths, tokenizer = recipe, recipe.lengths(divisor), processor.tokenizer
        self._letters = torch.tensor(tokenizer.convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz")))
        self._end, (group, size, accumulated) = tokenizer.eos_token_id, recipe.sizes
        settings |= {"beta": recipe.beta, "optim": "sgd"}
        stock = model._get_logits_processor
        model._get_logits_processor = lambda *args, **kwargs: self._with_the_steering(stock(*args, **kwargs))
        settings |= {"num_generations": group, "per_device_train_batch_size": size, "loss_type": recipe.loss_type}
        settings |= {"gradient_accumulation_steps": accumulated, "max_steps": len(self.lengths) // size // accumulated}
        settings |= {"max_completion_length": recipe.completions[2] // divisor, "gradient_checkpointing": True}
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        self._keeps_gradients = ranks == 1 and Hardware.device == "cpu"
        self._scratch = tempfile.TemporaryDirectory()  # vLLM reads it again at its first request
        folder = self._scratch.name
        if recipe.beta or settings.get("use_vllm"):  # each is loaded from where the policy came from
            model.save_pretrained(folder)
            processor.save_pretrained(folder)
            model.name_or_path = model.config._name_or_path = folder
        self.trainer = GRPOTrainer(
            model=model,
            reward_funcs=self._reward,
            args=arguments(**settings),
            train_dataset=Dataset.from_list(self._rows(processor.image_processor, divisor) * ranks),
            processing_class=processor,
            peft_config=self._adapters(model) if recipe.lora else None,
            callbacks=[self],
        )
        self.trainer.remove_callback(transformers.PrinterCallback)
        randomise(self.trainer.model, only="lora_")

    def _rows(self, images: Any, divisor: int) -> list[dict[str, Any]]:
        side, rows = (getattr(images, "patch_size", None) or 16) * (getattr(images, "merge_size", None) or 2), []
        high = 4 if divisor > 1 else 16
        for number, (of_the_image, of_the_text) in enumerate(self._recipe.prompts):
            image = noise_image(number, (side * round(of_the_image / divisor / high), side * high))
            turn = {"role": "user", "content": "abcd"[number] * (of_the_text // divisor - 7)}  # less the template's
            rows.append({"prompt": [turn], "image": image, "number": number})
        return rows

    def _adapters(self, model: Any) -> Any:
        if self._recipe.has_trls_adapters:
            return peft.LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj"], lora_dropout=0.05)
        wanted = re.compile(rf"(language|text)_model\.layers.*{self._recipe.lora}$")
        names = [name for name, _ in model.named_modules() if wanted.search(name)]
        return peft.LoraConfig(r=2, target_modules=names, lora_dropout=self._recipe.lora_dropout)

    def _with_the_steering(self, processors: Any) -> Any:
        lengths, drawn = torch.tensor(self.lengths[len(self.completions) :], device=Hardware.device), [0]
        letters = self._letters.to(Hardware.device)

        def steer(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            self.at_each_token()
            drawn[0] += 1
            steered = torch.full_like(scores, -math.inf).index_copy(1, letters, scores.index_select(1, letters))
            steered[:, self._end] = torch.where(lengths[: len(scores)] == drawn[0], 1e4, -math.inf)
            return steered

        return transformers.LogitsProcessorList([steer, *processors])

    def steer_vllm(self) -> None:
        engine = self.trainer.vllm_generation.llm
        generate = engine.generate

        def steered(prompts: list[Any], sampling_params: Any, **options: Any) -> Any:
            each = [sampling_params.clone() for _ in prompts]
            for row, own in enumerate(each, len(self.completions)):
                own.max_tokens, own.seed, own.allowed_token_ids = self.lengths[row], row, self._letters.tolist()
            with _disable_current_modes():  # the engine's own work is not the trainer's
                return generate(prompts, sampling_params=each, **options)

        engine.generate = steered

    def _reward(self, completion_ids: list[list[int]], number: list[int], **_: Any) -> list[float]:
        self.completions += completion_ids
        return [float(prompt not in self._recipe.tied and row % 3 == 0) for row, prompt in enumerate(number)]

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        if self._keeps_gradients:
            # A copy that torch does not see, so that it is no part of the step's memory.
            self.gradients += [w.grad.numpy().ravel().copy() for w in model.parameters() if w.grad is not None]

    def train(self) -> None:
        self.trainer.train()
        if list(map(len, self.completions)) != self.lengths:
            raise RuntimeError("The completions do not have the recipe's lengths.")
