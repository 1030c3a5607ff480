"""SFT, DPO and KTO take a dataset for text unless it has an `image` or `images` column.

Media inside messages are then tokenized into placeholders, and their pixels are dropped. The vision collators, in turn,
know no videos, extend only the token types over an answer, and let `max_length` cut where it will.
"""

import functools
from dataclasses import dataclass
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault
from vlfix._engine.wrappers import home_of
from vlfix._seams import places
from vlfix._seams.errors import CUT_IN_THE_PROCESSOR, FEWER_TOKENS, IN_A_TRAINER, IN_AN_OFFLINE_TRAINER
from vlfix._seams.models import beneath_peft
from vlfix._seams.subject import Subject
from vlfix._seams.trainers import offline
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.columns import is_stored, telling_rows
from vlfix._seams.trainers.parts import bare_model, sees_images
from vlfix._seams.trainers.redeeming import REDEEM
from vlfix._seams.trainers.rows import CONVERSATIONS, Row, has_image_column
from vlfix._seams.trainers.specs import EARLY_DPO, OFFLINE, find_spec
from vlfix._seams.trainers.state import once_per_trainer, state_of
from vlfix._seams.upstream import Trainer
from vlfix.patches.offline import _datasets, _early_dpo
from vlfix.patches.offline._collating import ID, REFERENCE_COLUMNS, collate_with_all_media
from vlfix.patches.offline._examples import videos_of

_WITH_MEDIA = (*CONVERSATIONS, "image", "images", *_datasets.VIDEO_COLUMNS)
_OF_MISSING_IMAGES = ("KeyError: 'images'", "Number of images provided (0) does not match number of image placeholders")
_PREPARING = {"_prepare_dataset", "process_row", "tokenize_row"}


@dataclass
class _Findings:
    rows: list[Row]
    """Those that show which media the datasets have."""
    dataset: Any = None
    is_rerouted: bool = False


@once_per_trainer
def _findings(_: Trainer) -> _Findings:
    return _Findings([])


def _subclass_methods(trainer: Trainer) -> dict[str, Any]:
    classes = [cls for cls in type(trainer).__mro__ if cls.__module__.partition(".")[0] not in ("trl", "transformers")]
    return {name: method for cls in classes[:-1] for name, method in vars(cls).items() if not name.startswith("__")}


def _leaves_the_data_to_trl(call: Call) -> bool:
    collator, options = call.get("data_collator"), getattr(call.get("args"), "dataset_kwargs", None) or {}
    if collator is not None and not offline.collation_of(collator):
        return False
    is_prepared = call.get("formatting_func") or (collator is None and options.get("skip_prepare_dataset"))
    is_trls = home_of(call.original).startswith("trl.") and _PREPARING.isdisjoint(_subclass_methods(call.instance))
    return is_trls and not is_prepared


def _needs_the_vision_collator(row: Row) -> bool:
    has_media = _datasets.has_inline_media(row) or videos_of(row, _datasets.VIDEO_COLUMNS)
    return bool(has_media) and "input_ids" not in row


def _tell_of_conversations(trainer: Trainer, rows: list[Row]) -> None:
    has_media = any("messages" in row and (has_image_column(row) or _needs_the_vision_collator(row)) for row in rows)
    if has_media and (listener := state_of(trainer).at_conversations_with_media):
        listener()


def _see_the_first_row(trainer: Trainer, row: Row) -> Row:
    findings = _findings(trainer)
    findings.rows.insert(0, row)
    _tell_of_conversations(trainer, findings.rows)
    state_of(trainer).first_row = None if is_stored(findings.dataset) else row
    has_a_processor = vars(trainer).get("_is_vlm")  # by now it has loaded one, for a model that was given by name
    if has_image_column(row) or not has_a_processor or not any(map(_needs_the_vision_collator, findings.rows)):
        return row
    acted(ID)
    findings.is_rerouted = True
    return {**row, "images": []}


def _finish_building(trainer: Trainer, findings: _Findings) -> None:
    model = beneath_peft(bare_model(trainer))
    if not (subject := Subject(model)).sees_images():
        return
    columns = _datasets.VIDEO_COLUMNS if sees_images(trainer) else ()
    shown = [name for name in columns if any(videos_of(row, [name]) for row in findings.rows)]
    shown = shown if findings.rows else list(columns)  # before TRL 0.29, DPO has looked at no row of a stream
    if early := state_of(trainer).early_collation:
        offline.attach(trainer.data_collator, early)
    if not (collation := offline.collation_of(trainer.data_collator)):
        return
    collation.config, collation.dtype, collation.video_columns = subject.model.config, model.dtype, shown
    collation.datasets = [trainer.train_dataset, *_datasets.each_of(trainer.eval_dataset)]
    collation.is_rerouted = findings.is_rerouted
    if hasattr(trainer, "_truncate_inputs") and trainer.args.max_length:
        collation.late_cut = trainer.args.max_length, trainer.args.truncation_mode


def take_the_vision_collator(call: Call) -> object:
    """Shows the constructor an `images` cell in the one row that it looks at, if the datasets have media."""
    trainer, dataset, model = call.instance, call.get("train_dataset"), call.get("model")
    may_see_images = isinstance(model, str) or (hasattr(model, "_modules") and Subject(model).sees_images())
    if not _leaves_the_data_to_trl(call) or not may_see_images or not type(dataset).__module__.startswith("datasets."):
        return call.run()
    state_of(trainer).has_trls_collator = True
    findings, datasets = _findings(trainer), [dataset, *_datasets.each_of(call.get("eval_dataset"))]
    findings.dataset, findings.rows = (
        dataset,
        [row for each in datasets for row in telling_rows(each, _WITH_MEDIA, reads_all_turns=True)],
    )
    _tell_of_conversations(trainer, findings.rows)  # early releases refuse options before they look at a row
    if find_spec(trainer) is not EARLY_DPO:
        look = functools.partial(_see_the_first_row, trainer)
        call.set("train_dataset", _datasets.with_a_look_at_the_first_row(dataset, look))
    result = call.run()
    if trainer.train_dataset is call.get("train_dataset"):
        trainer.train_dataset = dataset
    _finish_building(trainer, findings)
    findings.dataset, findings.rows = None, []
    return result


def keep_the_media_columns(call: Call, _: None) -> None:
    trainer = call.instance
    if find_spec(trainer) is EARLY_DPO and state_of(trainer).has_trls_collator:  # it forgets those that it made itself
        trainer._signature_columns = list(dict.fromkeys([*trainer._signature_columns, *_early_dpo.ENCODED_COLUMNS]))
    if not (collation := offline.collation_of(trainer.data_collator)):
        return
    wanted = ["image", "images", *collation.video_columns]
    wanted += REFERENCE_COLUMNS if getattr(trainer.args, "precompute_ref_log_probs", False) else ()
    wanted += ["tools", "chat_template_kwargs"] if collation.is_rerouted or collation.marking_template else []
    wanted += ["prompt", "chosen", "rejected", "chat_template_kwargs"] if collation.arguments else []
    trainer._signature_columns = list(dict.fromkeys([*trainer._signature_columns, *wanted]))


FAULT = Fault(
    id=ID,
    kind="wrong",
    trigger="SFT, DPO or KTO with media inside messages, videos, a max_length that cuts into media, or early DPO.",
    setting="SFT, DPO or KTO on media inside messages",
    effect="The model trains on placeholders without their pixels, or the batch crashes.",
    remedy="Each row's media reach the loss. A cut into media stops the run: set max_length=None.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    stock_runs=(),
    trainers=OFFLINE,
    requires=["stored-rows", "image-loading"],
    errors=[
        *(ErrorPattern(text, inside=IN_AN_OFFLINE_TRAINER, needs_a_traceback=True) for text in _OF_MISSING_IMAGES),
        ErrorPattern(CUT_IN_THE_PROCESSOR, near=IN_AN_OFFLINE_TRAINER, outside=IN_A_TRAINER),
        ErrorPattern(
            FEWER_TOKENS,
            near=IN_AN_OFFLINE_TRAINER,
            outside=IN_A_TRAINER,
            sizes=lambda tokens, features: tokens < features,
        ),
    ],
    upstream=["https://github.com/huggingface/trl/issues/5132"],
    fixes=[
        AtTrainer(
            "constructor",
            around=take_the_vision_collator,
            place=places.Constructor.MEDIA,
            needs=("train_dataset", "data_collator"),
            reads=("_is_vlm", "_truncate_inputs"),
        ),
        AtTrainer("signature columns", after=keep_the_media_columns),
        AtTrainer("collation", around=collate_with_all_media, place=places.Collator.MEDIA),
        AtTrainer(
            "early dataset", around=_early_dpo.prepare_or_leave_the_rows, reads=("is_vision_model", "process_row")
        ),
        AtTrainer("early collation", around=_early_dpo.collate_with_tickets, place=places.Collator.TICKETS),
        AtTrainer("early prediction", prepare=_early_dpo.cast_for_an_evaluation),
        *REDEEM,
    ],
)
