"""What subclasses, rewards and callbacks do to a batch, its images and its prompts, wherever they can reach them."""

import copy
import functools
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import torch
import transformers
from PIL import Image, ImageDraw
from stacks import MEDIA
from trl.trainer.utils import pad


def _pixels(edit):
    """From TRL 1.21 a batch holds each row's images, and each is edited as a tensor of values between -1 and 1."""

    def of_an_image(image):
        values = torch.tensor(numpy.array(image)).permute(2, 0, 1) / 127.5 - 1
        return Image.fromarray(((edit(values) + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 0).numpy())

    def edited(media):
        return edit(media) if torch.is_tensor(media) else [row and list(map(of_an_image, row)) for row in media]

    return lambda batch: batch | {MEDIA: edited(batch[MEDIA])}


def _seeded(like):
    return torch.rand(like.shape, generator=torch.Generator().manual_seed(0))


def _padded_on_the_left(batch):
    names = [name for name in batch if name in ("prompt_ids", "prompt_mask") or name.endswith("token_type_ids")]
    return batch | {name: torch.nn.functional.pad(batch[name], (2, 0)) for name in names}


def _half_blanked(pixels):
    pixels = pixels.clone()
    pixels[..., : pixels.shape[-2] // 2, :] = 0
    return pixels


# These leave the batch's meaning as it was.
KEEPING = {
    "deep copy": copy.deepcopy,
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
    "known keys": lambda batch: {name: value for name, value in batch.items() if "vlfix" not in name},
    "left padding": _padded_on_the_left,
    "times one": _pixels(lambda pixels: pixels.detach().double().cpu().float() * 1),
    "row by row": _pixels(lambda pixels: torch.stack(list(pixels.unbind()))),
    "padded rows": _pixels(lambda pixels: pad(list(pixels.unbind()))),
}
CHANGING = {
    "scale": _pixels(lambda pixels: pixels * 0.5),
    "noise": _pixels(lambda pixels: pixels + 0.1 * _seeded(pixels)),
    "mask": _pixels(lambda pixels: (_seeded(pixels) > 0.2) * pixels),
    "flip": _pixels(lambda pixels: pixels.flip(-1)),
    "clamp": _pixels(lambda pixels: pixels.clamp(-0.5, 0.5)),
    "region": _pixels(_half_blanked),
}


def _after_the_rollout(edit, cls):
    class Editing(cls):
        def _generate_and_score_completions(self, inputs):
            batch = edit(super()._generate_and_score_completions(copy.deepcopy(inputs)))
            with torch.random.fork_rng([]):  # after another rollout, only the edited batch keeps its media alive
                super()._generate_and_score_completions(inputs[::-1])
            gc.collect()
            return batch

    return Editing


def _after_the_split(edit, cls):
    class Editing(cls):
        def _prepare_inputs(self, inputs):
            return edit(super()._prepare_inputs(inputs))

    return Editing


def _in_the_loss(edit, cls):
    class Editing(cls):
        def _compute_loss(self, model, inputs):
            return super()._compute_loss(model, edit(inputs))

    return Editing


def _in_a_callback(edit, cls):
    class Editor(transformers.TrainerCallback):
        def on_substep_end(self, *_, **__):
            self.trainer._buffered_inputs = list(map(edit, self.trainer._buffered_inputs))

    class Watched(cls):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs, callbacks=[editor := Editor()])
            editor.trainer = self

    return Watched


POINTS = {"rollout": _after_the_rollout, "split": _after_the_split, "loss": _in_the_loss, "callback": _in_a_callback}


def _with_a_pass_without_images(cls):
    class PerceptionAware(cls):
        def _compute_loss(self, model, inputs):
            ids, mask = (torch.cat([inputs[f"prompt_{n}"], inputs[f"completion_{n}"]], 1) for n in ("ids", "mask"))
            with torch.no_grad():
                self._get_per_token_logps_and_entropies(model, ids, mask, inputs["completion_ids"].shape[1])
            return super()._compute_loss(model, inputs)

    return PerceptionAware


def _on_a_worker_thread(cls):
    class Threaded(cls):
        def _compute_loss(self, model, inputs):
            def forward(*args, **kwargs):
                with ThreadPoolExecutor(1) as pool:
                    return pool.submit(model, *args, **kwargs).result()

            return super()._compute_loss(forward, inputs)

    return Threaded


def _images_in(prompts, columns):
    parts = [part for turns in prompts for turn in turns for part in turn["content"] if isinstance(part, dict)]
    cells = [*columns.get("image", ()), *(image for cell in columns.get("images", ()) for image in cell or ())]
    return [image for image in (*cells, *(part.get("image") for part in parts)) if image is not None]


def _with_a_reward(edit_image, edit_prompt=lambda _: None):
    def subclass(cls):
        class Rewarded(cls):
            def __init__(self, *args, reward_funcs, **kwargs):
                def reward(prompts, **columns):
                    for image in _images_in(prompts, columns):
                        edit_image(image)
                    for turns in prompts:
                        edit_prompt(turns)
                    return reward_funcs(**columns)

                super().__init__(*args, reward_funcs=reward, **kwargs)

        return Rewarded

    return subclass


def _add_a_question(turns):
    if isinstance(turns[-1]["content"], list):
        turns[-1]["content"].append({"type": "text", "text": "Is it right?"})


# Each gives a subclass whose step is that of the plain class.
HABITS = {
    "resample": functools.partial(_after_the_rollout, lambda batch: batch),
    "pass without images": _with_a_pass_without_images,
    "worker thread": _on_a_worker_thread,
    "reward draws": _with_a_reward(lambda image: ImageDraw.Draw(image).rectangle((4, 4, 40, 40), fill="red")),
    "reward shrinks": _with_a_reward(lambda image: image.thumbnail((32, 32))),
    "reward asks": _with_a_reward(lambda _: None, _add_a_question),
}
