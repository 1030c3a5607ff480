"""Reads one row as the model would get it, and says what is wrong with it."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from vlfix._preview.feeding import Feed, StreamEnded, rollout_method
from vlfix._preview.findings import ShownRow
from vlfix._preview.recording import Record, Recorder
from vlfix._preview.sequences import Tokens, pieces_of, sequences_in
from vlfix._seams.context import context
from vlfix._seams.models import outermost_model
from vlfix._seams.placeholders import placeholder_ids
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.columns import KIND_IN, media_in_cell
from vlfix._seams.trainers.encoder import Encoder
from vlfix._seams.trainers.rows import CONVERSATIONS
from vlfix._seams.upstream import Trainer

_LONGEST_CAUSE = 600
_NO_IDS = "Any tokens: the collator gives no `input_ids`, so this trainer encodes its rows in a way of its own."


def _has_media(inputs: Mapping[str, Any]) -> bool:
    return any(word in name for name in inputs for word in ("pixel", "image", "video", "audio", "features", "patches"))


def _processor_of(trainer: Trainer) -> Any:
    found = [vars(trainer).get(name) for name in ("processing_class", "tokenizer")]
    found += [getattr(trainer.data_collator, name, None) for name in ("processor", "tokenizer")]
    return next((each for each in found if each is not None), None)


def _in_words(error: Exception) -> str:
    words = " ".join(str(error).removeprefix("vlfix: ").split())[:_LONGEST_CAUSE]
    is_worded = isinstance(error, StreamEnded) or str(error).startswith("vlfix: ")
    return words if is_worded else f"{type(error).__name__}: {words}"


class Reader:
    """It must be built in a worker."""

    def __init__(self, trainer: Trainer, in_detail: bool) -> None:
        self._feed, self._recorder, self._in_detail = Feed(trainer), Recorder(in_detail), in_detail
        self._samples = rollout_method(trainer) is not None
        model = outermost_model(trainer.model)
        self._config: Any = getattr(model, "config", None)
        self._sees_images = model is not None and Subject(model).sees_images()
        self._processor = _processor_of(trainer)
        self._placeholders: set[int] | None = None
        self._usual_calls = {0}

    def rows(self, numbers: Sequence[int]) -> Iterator[ShownRow]:
        for number, read in self._feed.rows(numbers):
            shown = ShownRow(number)
            try:
                with context.having(row_number=number):
                    self._fill(shown, read)
            except Exception as error:
                shown.problem = self._recorder.record.unpaired or _in_words(error)
                shown.unseen += ["The rest of the stream, which an error has ended."] * isinstance(error, StreamEnded)
            yield shown

    def _fill(self, shown: ShownRow, read: Callable[[], Any]) -> None:
        self._recorder.record = Record()
        row = read()
        written = copy.copy(row) if isinstance(row, Mapping) else {}  # collators take cells out of their rows
        inputs = self._feed.inputs(row)
        # vlfix tries the processor on blank images when it first meets a kind of row, and not the second time.
        if self._recorder.record.calls not in self._usual_calls:
            self._recorder.record = Record()
            inputs = self._feed.inputs(read())
            self._usual_calls.add(self._recorder.record.calls)
        processor = self._recorder.processor or self._processor
        if self._placeholders is None or self._recorder.processor not in (None, self._processor):
            self._processor, self._placeholders = processor, placeholder_ids(self._config, processor)
        record, placeholders = self._recorder.record, self._placeholders
        sequences = sequences_in(inputs, getattr(self._config, "is_encoder_decoder", False))
        shown.media, shown.tokens = record.media, max((len(each.ids) for each in sequences), default=0)
        shown.trained_tokens = sum(sum(each.trained or ()) for each in sequences)
        shown.unseen = self._unseen(sequences, inputs)
        shown.problem = self._problem(sequences, written, inputs, placeholders) if sequences else None
        if self._in_detail and sequences:
            tokenizer = getattr(processor, "tokenizer", processor)
            shown.sequences = [pieces_of(each, placeholders, tokenizer) for each in sequences]
            self._share_out(sequences[0].ids, placeholders)

    def _unseen(self, sequences: list[Tokens], inputs: Mapping[str, Any]) -> list[str]:
        has_no_tokenizer = not hasattr(getattr(self._processor, "tokenizer", self._processor), "decode")
        has_pixels = any("pixel" in name and value is not None for name, value in inputs.items())
        lacks = {
            _NO_IDS: not sequences,
            "Which tokens are trained: the batch has no labels for them.": (
                sequences and not self._samples and sequences[0].trained is None
            ),
            "The words: give the trainer a `processing_class`.": sequences and self._in_detail and has_no_tokenizer,
            "The images: no processor of transformers was given them.": has_pixels and not self._recorder.record.media,
        }
        return [what for what, holds in lacks.items() if holds]

    def _problem(
        self, sequences: list[Tokens], row: Mapping[str, Any], inputs: Mapping[str, Any], placeholders: set[int]
    ) -> str | None:
        record = self._recorder.record
        counts = [sum(token in placeholders for token in each.ids) for each in sequences]
        made = max((sum(token in placeholders for token in ids) for ids in record.ids), default=None)
        if record.unpaired:
            return record.unpaired
        if made is not None and min(counts) < made:
            return f"its media take {made} placeholders, and it is cut to {min(counts)} of them. Raise max_length."
        if made is not None and max(counts) > made:
            return f"it has {max(counts)} placeholders, and its media fill {made}. Take the others out of its text."
        if made == 0 and placeholders and record.media:
            return "it has media, and no placeholder for them in its text"
        if self._sees_images and not record.media and not _has_media(inputs):
            meant = [name for name in (*KIND_IN, *CONVERSATIONS) if any(media_in_cell(name, row.get(name)))]
            if max(counts):
                return f"it has {max(counts)} placeholder(s), and the model gets no media for them"
            if meant:
                return f"the media in `{meant[0]}` do not reach the model"
        if any(each.trained is not None and not any(each.trained) for each in sequences):
            return "it has nothing to learn: none of its tokens is trained. Its answer is empty, masked or cut off."
        return None

    def _share_out(self, ids: list[int], placeholders: set[int]) -> None:
        """Gives each medium its number of tokens, where that can be told."""
        record = self._recorder.record
        runs = [len(list(run)) for is_one, run in itertools.groupby(ids, placeholders.__contains__) if is_one]
        images, videos = ([medium for medium in record.media if medium.kind == kind] for kind in ("image", "video"))
        counts: list[int] = []
        if len(record.media) == 1 or (len(runs) == len(record.media) and not (images and videos)):
            counts = [sum(runs)] if len(record.media) == 1 else runs
        elif len(videos) < 2:  # tiles, rows of patches and timestamps each break a run
            with self._recorder.paused(), contextlib.suppress(Exception):
                encoder = Encoder(self._processor)
                alone = [encoder.showing({"type": "image", "image": image}) for image in record.images[: len(images)]]
                rows = [encoder.run([each])["input_ids"][0].tolist() for each in alone]
                counts = [sum(token in placeholders for token in row) for row in rows]
                counts += [sum(runs) - sum(counts)] * len(videos)
        for medium, count in zip(images + videos, counts if sum(counts) == sum(runs) > 0 else (), strict=False):
            medium.tokens = count
