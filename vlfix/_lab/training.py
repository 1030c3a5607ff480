"""A GRPOTrainer on a tiny model, with scripted completions, that records what its rollouts and its loss saw."""

import contextlib
import functools
import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import torch
import transformers
from PIL import Image
from trl import GRPOConfig, GRPOTrainer

from vlfix._engine.releases import matches
from vlfix._engine.stack import detect
from vlfix._lab.case import Unavailable, gap
from vlfix._lab.families import processor
from vlfix._lab.families.parts import EOS, FIRST_WORD
from vlfix._lab.models import Hardware, build, gradients, in_tower, logits, noise
from vlfix._seams.upstream import Module, Tensor

QUESTIONS = ("Why?", "Tell me all that you see.", "And this?", "Name one thing.")
SIZES = ((16, 16), (24, 8), (16, 24), (8, 8))
_SCRATCH = tempfile.TemporaryDirectory(prefix="vlfix-")


def has_trl(releases: str) -> bool:
    return matches({"trl": releases}, detect())


TAKES_IMAGE_LISTS = has_trl(">=0.24")


def noise_image(seed: int) -> object:
    width, height = SIZES[seed % len(SIZES)]
    return Image.fromarray(((noise(height, width, 3, seed=seed) + 1) * 127).byte().numpy())


def dataset(counts: Sequence[int | None] = (1, 1, 1, 1), column: str | None = None) -> Any:
    """Returns rows with these numbers of images. None leaves the cell empty."""
    column = column or ("image" if set(counts) == {1} else "images")
    cells: list[Any] = [
        None if n is None else [noise_image(row + 5 * i) for i in range(n)] for row, n in enumerate(counts)
    ]
    prompts = [[{"role": "user", "content": QUESTIONS[row % len(QUESTIONS)]}] for row in range(len(counts))]
    cells = [cell[0] if cell else None for cell in cells] if column == "image" else cells
    return datasets.Dataset.from_dict({"prompt": prompts, "row": list(range(len(counts))), column: cells})


def script(row: int, draw: int) -> list[int]:
    """Returns a completion whose first token names its row and draw. Later rows get longer ones."""
    words = [FIRST_WORD + (7 * row + 13 * draw + 29 * step) % 90 for step in range(1, 1 + row + draw)]
    return [FIRST_WORD + 2 * row + draw, *words, EOS]


@functools.cache
def saved_model(family: str) -> str:
    """Returns the trainer loads its reference model from the folder that the policy came from."""
    build(family).save_pretrained(folder := f"{_SCRATCH.name}/{family}")
    return folder


def arguments(**changes: Any) -> Any:
    settings = {"output_dir": f"{_SCRATCH.name}/out", "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    settings |= {"use_cpu": Hardware.device == "cpu", "bf16": False, "gradient_checkpointing": False, "beta": 0.0}
    settings |= {"max_steps": 1, "learning_rate": 0.0, "max_grad_norm": 0.0, "max_completion_length": 7}
    settings |= {"per_device_train_batch_size": 8, "num_generations": 2, "logging_strategy": "no"}
    optional = {"max_prompt_length": None, "shuffle_dataset": False}
    settings |= {name: value for name, value in optional.items() if name in GRPOConfig.__dataclass_fields__}
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # 4.x leaves the last trainer's choice here
    made = GRPOConfig(**settings | changes)
    made._n_gpu = min(made.n_gpu, 1)  # with several GPUs in view, Trainer would wrap the model in DataParallel
    return made


def lora(model: Module, towers: bool) -> object:
    import peft

    names = [name for name, _ in model.named_modules() if name.endswith(("q_proj", "v_proj", "qkv"))]
    return peft.LoraConfig(r=2, target_modules=[name for name in names if towers or not in_tower(name)])


def reward_of(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [float(sum(ids) % 5 + ids[0] % 2 / 2) for ids in completion_ids]


@contextlib.contextmanager
def needing_a_kernel() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "active drivers" in str(error) or type(error).__name__ == "InterpreterError":
            raise Unavailable("this TRL scores with a Triton kernel, which needs a GPU or numpy<2.4") from error
        raise


class _RecordGradients(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[Tensor] = []

    def on_pre_optimizer_step(self, *_: object, model: Module, **__: object) -> None:
        self.steps.append(gradients(model))


class RecordingTrainer(GRPOTrainer):
    """Its overrides only look on, and steer the rollout; the stock methods do the work."""

    def __init__(
        self,
        family: str,
        data: Any = None,
        *,
        adapters: str | None = None,
        scripted: bool = True,
        model: Module | None = None,
        reward: Any = reward_of,
        stops: Sequence[int] = (),
        **settings: Any,
    ) -> None:
        self.family, self.scripted = family, scripted
        self.favourite: int | None = None
        self.rollout_logps: dict[tuple[int, ...], Tensor] = {}
        self.loss_logps: dict[tuple[int, ...], Tensor] = {}
        self.micro_batches: list[list[tuple[int, ...]]] = []
        self.recorder = _RecordGradients()
        self._scripts: list[list[int]] = []
        self._steps: list[Tensor] = []
        self._is_scoring = False
        model = build(family) if model is None else model
        model.generation_config.eos_token_id = list(stops) or EOS
        if settings.get("beta") and not adapters:
            model.config._name_or_path = model.config._name_or_path or saved_model(family)
            model.config.architectures = [type(model).__name__]
        model.get_output_embeddings().register_forward_hook(self._steer)
        super().__init__(
            model=model,
            reward_funcs=reward,
            args=arguments(**settings),
            train_dataset=dataset() if data is None else data,
            processing_class=processor(family),
            peft_config=lora(model, adapters == "all") if adapters else None,
            callbacks=[self.recorder],
        )
        self.remove_callback(transformers.PrinterCallback)

    def _steer(self, _: object, __: object, scores: Tensor) -> Tensor:
        if torch.is_grad_enabled() or self._is_scoring or not self._scripts:
            return scores
        step, steered = len(self._steps), scores.clone()
        self._steps.append(scores[:, -1].float().log_softmax(-1).cpu())
        for index, tokens in enumerate(self._scripts if self.scripted else ()):
            steered[index, -1, tokens[min(step, len(tokens) - 1)]] = 1e3
        if self.favourite is not None and step == self.args.max_completion_length - 1:
            steered[0, -1, self.favourite] = 1e4
        return steered

    def _completion(self, ids: Tensor) -> tuple[int, ...]:
        """Returns a completion up to its end, which a mask of truncated completions would hide."""
        tokens = ids.tolist()[: self.args.max_completion_length]
        return tuple(tokens[: tokens.index(EOS) + 1] if EOS in tokens else tokens)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        self._scripts, self._steps = [script(row["row"], index % 2) for index, row in enumerate(inputs)], []
        try:
            batch = super()._generate_and_score_completions(inputs)
        finally:
            self._scripts = []
        for index, tokens in enumerate(map(self._completion, batch["completion_ids"])):
            self.rollout_logps[tokens] = torch.stack(
                [step[index, token] for step, token in zip(self._steps, tokens, strict=False)]
            )
        self.last_batch = batch
        return batch

    def _get_per_token_logps_and_entropies(
        self, model: Module, ids: Tensor, mask: Tensor, *args: object, **kwargs: object
    ) -> Any:
        self._is_scoring = True
        try:
            result = super()._get_per_token_logps_and_entropies(model, ids, mask, *args, **kwargs)
        finally:
            self._is_scoring = False
        kept = result[0].shape[1]
        if torch.is_grad_enabled():
            self.micro_batches.append(list(map(self._completion, ids[:, -kept:])))
            for tokens, logps in zip(self.micro_batches[-1], result[0].detach(), strict=True):
                self.loss_logps[tokens] = logps[: len(tokens)]
        return result

    def run(self) -> "RecordingTrainer":
        with contextlib.redirect_stdout(io.StringIO()), needing_a_kernel():
            self.train()
        return self

    def alone(self) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Yields what a fresh model gives each scripted completion, one unpadded sample at a time."""
        model = build(self.family).eval()
        for tokens in self.rollout_logps:
            with torch.no_grad():
                logps = logps_alone(self, model, tokens)
            yield tokens, logps

    def loss_error(self, with_rollout: bool = False) -> float:
        sources = [self.loss_logps, self.rollout_logps] if with_rollout else [self.loss_logps]
        return max(gap(source[tokens], right) for tokens, right in self.alone() for source in sources)


def logps_alone(trainer: RecordingTrainer, model: Module, tokens: tuple[int, ...], temperature: float = 1) -> Tensor:
    row, prepare = trainer.train_dataset[(tokens[0] - FIRST_WORD) // 2], trainer.processing_class
    images = [row["image"]] if row.get("image") else row.get("images") or []
    content = [*[{"type": "image"}] * len(images), {"type": "text", "text": row["prompt"][0]["content"]}]
    text = prepare.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    batch = dict(
        prepare(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
    )
    tail = torch.tensor([tokens])
    tails: dict[str, Tensor | int] = {
        "input_ids": tail,
        "attention_mask": 1,
        "token_type_ids": 0,
        "mm_token_type_ids": 0,
    }
    batch |= {name: torch.cat([batch[name], 0 * tail + value], 1) for name, value in tails.items() if name in batch}
    model.model.rope_deltas = None
    scores = logits(model, batch)[0, -len(tokens) - 1 : -1] / temperature
    return scores.log_softmax(-1).cpu().gather(1, tail.T)[:, 0]


def loss_error(family: str, counts: Sequence[int | None] = (1, 1, 1, 1), micro_batch: int = 8) -> float:
    sizes: dict[str, Any] = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": 8 // micro_batch,
    }
    return RecordingTrainer(family, dataset(counts), **sizes).run().loss_error()


def right_or_refused(trainer: RecordingTrainer, *words: str) -> float:
    try:
        trainer.run()
    except ValueError as error:
        if all(word in str(error) for word in words):
            return 0
        raise
    return trainer.loss_error()
