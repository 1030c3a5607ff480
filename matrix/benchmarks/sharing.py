"""What the speed-ups save: vlfix with them over vlfix without, in turns within one run of one trainer."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from datasets import Dataset
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from trl import GRPOTrainer

import vlfix
from vlfix._engine import registry
from vlfix._lab.models import Hardware
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import adapters, noise_image
from vlfix._lab.training import arguments

from . import smolvlm
from .measure import Gauge, Row, row

SPEEDUPS = [fault.id for fault in registry.faults() if fault.kind == "speed-up"]
Meter = Callable[[dict[str, float]], contextlib.AbstractContextManager[None]]


class _Flops(TorchDispatchMode):
    """torch's formulas, and one for the CPU's attention kernel, which it counts as nothing."""

    total = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function._overloadpacket.__name__
        if name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
            queries, keys = args[1:3] if name.endswith("backward") else args[:2]
            self.total += (10 if name.endswith("backward") else 4) * queries.numel() * keys.shape[-2]
        elif formula := flop_registry.get(function._overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


@contextlib.contextmanager
def _counted(figures: dict[str, float]) -> Iterator[None]:
    with _Flops() as flops, Gauge() as gauge:
        yield
    figures.update(flops=flops.total, memory=gauge.peak)


@contextlib.contextmanager
def _timed(figures: dict[str, float]) -> Iterator[None]:
    if on_gpu := Hardware.device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    yield
    if on_gpu:
        torch.cuda.synchronize()
        figures["memory"] = torch.cuda.max_memory_allocated()
    figures["seconds"] = time.perf_counter() - start


def _steps(trainer: Any, turns: Sequence[tuple[bool | None, Meter]]) -> list[dict[str, float]]:
    """One optimizer step for each turn, which may turn the speed-ups on or off. `decoding` is in seconds."""
    results: list[dict[str, float]] = []
    model = next(part for part in trainer.model.modules() if hasattr(type(part), "_sample"))
    draws: list[float] = []

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            is_on, meter = turns[len(results)]
            if is_on is not None:
                vlfix.apply(only=SPEEDUPS) if is_on else vlfix.apply(skip=SPEEDUPS)
            results.append({})
            draws.clear()
            stack.enter_context(meter(results[-1]))

        def on_step_end(self, *_: Any, **__: Any) -> None:
            stack.close()
            results[-1]["decoding"] = draws[-1] - draws[0]

    def note_the_time(_: Any, scores: Any) -> Any:
        float(scores[0, 0])  # waits for the device
        draws.append(time.perf_counter())
        return scores

    stock = model._get_logits_processor
    model._get_logits_processor = lambda *args, **kwargs: type(own := stock(*args, **kwargs))([*own, note_the_time])
    trainer.args.max_steps = len(turns)
    trainer.add_callback(callback := Turns())
    with contextlib.ExitStack() as stack:
        trainer.train()
    trainer.remove_callback(callback)
    del model._get_logits_processor
    return results


def _settings(group: int, tokens: int, prompts: int = 1) -> dict[str, Any]:
    settings = {"num_generations": group, "per_device_train_batch_size": group, "gradient_accumulation_steps": prompts}
    lengths = {"max_completion_length": tokens, "generation_kwargs": {"min_new_tokens": tokens}}
    return settings | lengths | {"gradient_checkpointing": True}


def _trainer(model: Any, processor: Any, side: int, lora: Any, **settings: Any) -> Any:
    turn = [{"role": "user", "content": "Say all that you see in this picture."}]
    return GRPOTrainer(
        model=model,
        reward_funcs=lambda completions, **_: list(map(float, range(len(completions)))),
        args=arguments(**settings),
        train_dataset=Dataset.from_list(
            [{"prompt": turn, "image": noise_image(seed, (side, side))} for seed in (0, 1)]
        ),
        processing_class=processor,
        peft_config=lora,
    )


def _with_the_limit(what: str, make: Callable[[int, int], Any], group: int, tokens: int, target: str = "") -> Row:
    """A row's FLOPs with one token and with two give its prompt's, and the rest is its completion's."""
    plain, shared = (own["flops"] for own in _steps(make(group, tokens), [(False, _counted), (True, _counted)]))
    one, two = (_steps(make(2, length), [(False, _counted)])[0]["flops"] / 2 for length in (1, 2))
    limit = plain / (plain - (group - 1) * (2 * one - two))
    return row(f"{what}: times fewer FLOPs, and the limit", f"{plain / shared:.2f} of {limit:.2f}", target)


def tiny_models() -> Iterator[Row]:
    vlfix.apply(strict=True)

    def make(family: str) -> Callable[[int, int], Any]:
        def trainer(group: int, tokens: int) -> Any:
            model, processor = tiny(family)
            return _trainer(model, processor, 112, adapters(model), **_settings(group, tokens, prompts=2))

        return trainer

    for family in ("qwen2_5_vl", "qwen3_vl", "idefics3", "gemma3"):
        yield _with_the_limit(f"Tiny {family}, two groups of 8, 8 tokens", make(family), 8, 8)
    for group, tokens in ((2, 8), (4, 8), (16, 8), (8, 32), (8, 128)):
        what = f"Tiny qwen2_5_vl, two groups of {group}, {tokens} tokens"
        yield _with_the_limit(what, make("qwen2_5_vl"), group, tokens)


def real_model() -> Iterator[Row]:
    vlfix.apply(strict=True)
    what, tokens = "SmolVLM-256M, three tiles, a group of 8, 8 tokens", 8
    trainer = smolvlm.trainer(True, tiles_across=2, **_settings(8, tokens))
    turns = [(True, _counted), (False, _counted), (True, _timed), (False, _timed)]
    shared, plain, fast, slow = _steps(trainer, turns)
    longer = _steps(smolvlm.trainer(True, tiles_across=2, **_settings(2, tokens + 1)), [(False, _counted)])[0]
    limit = plain["flops"] / (plain["flops"] / 8 + 7 * tokens * (longer["flops"] / 2 - plain["flops"] / 8))
    fewer = f"{plain['flops'] / shared['flops']:.2f} of {limit:.2f}"
    yield row(f"{what}: times fewer FLOPs, and the limit", fewer, "at least 5")
    yield row("The same: times faster", slow["seconds"] / fast["seconds"], "at least 2.5")
    yield row("The same: peak memory", shared["memory"] / plain["memory"], "at most 1")
    yield row("The same: decoding's share of the faster step", fast["decoding"] / fast["seconds"])


def nothing_to_share() -> Iterator[Row]:
    """Each row gets an image of its own, as under augmentation."""
    vlfix.apply(strict=True)
    trainer, seeds = smolvlm.trainer(True, **_settings(8, 8)), iter(range(10**6))
    trainer.processing_class.image_processor.max_image_size = {"longest_edge": 128}
    trainer.processing_class.image_seq_len = 4
    trainer.train_dataset = trainer.train_dataset.with_transform(
        lambda rows: rows | {"image": [noise_image(next(seeds), (256, 256)) for _ in rows["prompt"]]}
    )
    order = [True, False, False, True] * 3
    plain, shared, *timed = _steps(trainer, [(False, _counted), (True, _counted), *((own, _timed) for own in order)])
    on, off = ([own["seconds"] for own, is_on in zip(timed, order, strict=True) if is_on is s] for s in (True, False))
    what = "SmolVLM-256M, 8 rows that all differ"
    yield row(f"{what}: step time", statistics.median(a / b for a, b in zip(on, off, strict=True)), "at most 1.02")
    yield row(f"{what}: peak memory", shared["memory"] / plain["memory"], "at most 1")


def _of_three_billion_weights() -> tuple[Any, Any]:
    """Qwen2.5-VL-3B's sizes. Its weights are random, since nothing may be downloaded."""
    model, processor = tiny("qwen2_5_vl")
    text = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "vocab_size": 151936}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 2}
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 2048}
    config = model.config
    config.text_config.update(text | {"layer_types": ["full_attention"] * 36})
    config.vision_config.update(vision | {"fullatt_block_indexes": [7, 15, 23, 31]})
    (getattr(config.text_config, "rope_parameters", None) or config.text_config.rope_scaling)["mrope_section"] = [
        16,
        24,
        24,
    ]
    processor.image_processor = type(processor.image_processor)(size={"shortest_edge": 56**2, "longest_edge": 896**2})
    with torch.device("cuda"):
        large = model._from_config(config, torch_dtype=torch.bfloat16)
    large.generation_config = model.generation_config
    return large, processor


def three_ways() -> tuple[str, dict[str, dict[str, float]]]:
    """Returns what was measured, and a step's seconds and peak bytes on stock, patched and with the speed-ups.

    Each side has its own trainer on the same weights, and its first step warms it up. A CPU gets the tiny model.
    """
    import peft

    on_gpu, figures = Hardware.device == "cuda", {}
    model, processor = _of_three_billion_weights() if on_gpu else tiny("qwen2_5_vl")
    side, tokens = (896, 64) if on_gpu else (112, 8)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    for name in ("stock", "patched", "speed-ups"):
        vlfix.undo()
        if name != "stock":
            vlfix.apply(strict=True, speedups=name == "speed-ups")
        trainer = _trainer(model, processor, side, None, bf16=True, **_settings(8, tokens))
        first, *timed = _steps(trainer, [(None, _timed if on_gpu else _counted), *[(None, _timed)] * 3])
        peak = max(own.get("memory", first["memory"]) for own in timed)
        figures[name] = {"seconds": statistics.median(own["seconds"] for own in timed), "bytes": peak}
        model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    sizes = "Qwen2.5-VL-3B's sizes" if on_gpu else "A tiny Qwen2.5-VL"
    return f"{sizes}, LoRA, {(side // 28) ** 2} image tokens, a group of 8, {tokens} tokens", figures
