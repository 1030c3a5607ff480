"""From TRL 1.21: trainers whose sampling method takes its rows in chunks, and what their rows are sampled from."""

import dataclasses
import functools
import itertools

import torch

from matrix.forks import with_copies
from vlfix._lab.case import gap
from vlfix._lab.families.parts import FIRST_WORD
from vlfix._lab.steps.alone import Reference
from vlfix._lab.steps.recorded import run_around, take_step

CHUNKS = {"whole": [[0, 1, 2, 3]], "halves": [[0, 1], [2, 3]], "reversed": [[3, 2, 1, 0]]}
TOKENS = range(FIRST_WORD, FIRST_WORD + 3)


def in_chunks(sample, chunks, edit, prompt_ids, images, num_generations):
    completions = {}
    for chunk in chunks:
        rows = images and [edit(images[place]) for place in chunk]
        found = sample([prompt_ids[place] for place in chunk], rows, num_generations)[0]
        completions.update(zip(chunk, found, strict=True))
    return [completions[place] for place in sorted(completions)], None, None


def chunking(way, chunks, edit, cls):
    def through_super(self, prompt_ids, images, num_generations):
        return in_chunks(
            functools.partial(cls._generate_single_turn, self), chunks, edit, prompt_ids, images, num_generations
        )

    def through_a_copy(self, prompt_ids, images, num_generations):
        assert self._get_image_inputs  # a copy of TRL's method has this name in its own code
        return in_chunks(functools.partial(copy, self), chunks, edit, prompt_ids, images, num_generations)

    def without_names(self, *args):
        return through_super(self, *args)

    copy = with_copies(["_generate_single_turn"], cls)._generate_single_turn
    while hasattr(copy, "__wrapped__"):
        copy = copy.__wrapped__
    method = {"super": through_super, "copy": through_a_copy, "*args": without_names}[way]
    return type("Chunking", (cls,), {"_generate_single_turn": method})


def editing_the_ids(edit, has_names, chunks, cls):
    def with_names(self, prompt_ids, images, num_generations):
        sample = functools.partial(cls._generate_single_turn, self)
        return in_chunks(sample, chunks, copied, list(map(edit, prompt_ids)), images, num_generations)

    def without_names(self, *args):
        return with_names(self, *args)

    return type("Editing", (cls,), {"_generate_single_turn": with_names if has_names else without_names})


def first_logps(plan, prepare=lambda _: None):
    """Returns each sampled row's log-probs for its first token, in the order of sampling, and the rows' numbers."""
    logps = []

    def looking(stock, *args, **kwargs):
        processors, steps = stock(*args, **kwargs), itertools.count()

        def look(_, scores):
            logps.extend(scores.log_softmax(-1)[:, TOKENS] if next(steps) == 0 else ())
            return scores

        processors.insert(0, look)
        return processors

    def watch(trainer):
        run_around(trainer.model, "_get_logits_processor", looking)
        prepare(trainer)

    rows = take_step(dataclasses.replace(plan, is_steered=False), watch).rows
    return torch.stack(logps), list(rows.values())


def sampling_error(plan, way, chunks, edit=lambda row: row, seen_as=None, before_the_reference=lambda: None):
    """Measures against one sample at a time. `seen_as` is the plan with the edited images."""
    found, rows = first_logps(dataclasses.replace(plan, subclass=functools.partial(chunking, way, chunks, edit)))
    before_the_reference()
    alone = Reference(seen_as or plan)
    order = [rows[place] for chunk in chunks for place in chunk]
    right = {row: torch.cat([alone.logps_of(row, [token]) for token in TOKENS]) for row in set(order)}
    return gap(found, torch.stack([right[row] for row in order]))


def copied(row):
    return [image.copy() for image in row or ()]
