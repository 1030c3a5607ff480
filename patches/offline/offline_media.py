"""SFT, DPO and KTO take a dataset for text unless it has an `image` or `images` column.

Media inside messages are then tokenized into placeholders, and their pixels are dropped. The vision collators, in turn,
know no videos, extend only the token types over an answer, and let `max_length` cut where it will.
"""

import functools
from dataclasses import dataclass
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import is_first_rank, warn
from vlfix._engine.records import DECLINED, ErrorPattern, Fault
from vlfix._engine.wrappers import home_of
from vlfix._seams import places
from vlfix._seams.models import beneath_peft
from vlfix._seams.subject import Subject
from vlfix._seams.trainers import offline
from vlfix._seams.trainers.columns import names_in
from vlfix._seams.trainers.encoder import Encoder
from vlfix._seams.trainers.offline import (
    CONVERSATIONS,
    EARLY_DPO,
    IN_AN_OFFLINE_TRAINER,
    SFT,
    WITH_A_VISION_COLLATOR,
    Collation,
    at_offline,
)
from vlfix._seams.trainers.parts import bare_model, sees_images
from vlfix._seams.trainers.redeeming import REDEEM
from vlfix._seams.trainers.rows import Row, has_image_column, images_of
from vlfix._seams.trainers.samples import sample_of
from vlfix._seams.trainers.state import once_per_trainer, state_of
from vlfix._seams.trainers.unseen import unseen_in
from vlfix._seams.upstream import Module, Trainer
from vlfix.patches.offline import _datasets, _early_dpo
from vlfix.patches.offline._collating import ID, REFERENCE_COLUMNS, collate_with_all_media
from vlfix.patches.offline._examples import videos_of

_PREPARING = {"_prepare_dataset", "process_row", "tokenize_row"}


@dataclass
class _Findings:
    rows: list[Row]
    """Those that show which media the datasets have."""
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


def _see_the_first_row(findings: _Findings, may_reroute: bool, row: Row) -> Row:
    findings.rows.insert(0, row)
    if has_image_column(row) or not may_reroute or not any(map(_needs_the_vision_collator, findings.rows)):
        return row
    acted(ID)
    findings.is_rerouted = True
    return {**row, "images": []}


def _check_the_columns(trainer: Trainer, rows: list[Row], shown: list[str]) -> None:
    methods = filter(callable, _subclass_methods(trainer).values())
    taken = {*CONVERSATIONS, *shown, *(name for method in methods for name in names_in(method))}
    taken |= {"image", "images"} if sees_images(trainer) else set()
    samples = [sample_of(row.get(offline.opening_column(row)), images_of(row)) for row in rows]
    found = [each for row, sample in zip(rows, samples, strict=True) for each in unseen_in(row, sample, taken)]
    for unseen in dict.fromkeys(each for each in found if each.kind != "audio"):
        remedy = "Name the column `images` or `videos`, or put each into its message"
        if not sees_images(trainer):
            remedy = "Pass the model's processor as processing_class, with the media in `images` or `videos`"
        complaint = (
            f"the column `{unseen.column}` holds {unseen.kind}s, which {type(trainer).__name__} never shows to the "
            f"model. {remedy}, or remove the column."
        )
        if unseen.is_certain:
            raise ValueError(f"vlfix: {complaint}")
        warn(f"{complaint} If it is only a record, all is well.")


def _warn_of_placeholders_in_the_labels(collator: Any) -> None:
    if not collator.completion_only_loss and not getattr(collator, "assistant_only_loss", False) and is_first_rank():
        other = ", or set assistant_only_loss=True" * hasattr(collator, "assistant_only_loss")
        warn(
            "SFT will also train the model to predict the prompt and its image placeholders, which can be most of the "
            "loss. To train on the answers alone, use `prompt` and `completion` columns with "
            f"completion_only_loss=True{other}."
        )


def _finish_building(trainer: Trainer, findings: _Findings) -> None:
    model = beneath_peft(bare_model(trainer))
    if not (subject := Subject(model)).sees_images():
        return
    columns = _datasets.VIDEO_COLUMNS if sees_images(trainer) else ()
    shown = [name for name in columns if any(videos_of(row, [name]) for row in findings.rows)]
    shown = shown if findings.rows else list(columns)  # before TRL 0.29, DPO has looked at no row of a stream
    _check_the_columns(trainer, findings.rows, shown)
    if offline.offline_spec(trainer) is EARLY_DPO and sees_images(trainer):
        arguments = {name: getattr(trainer.args, name, None) for name in _early_dpo.ARGUMENTS}
        offline.attach(trainer.data_collator, Collation(Encoder(trainer.processing_class), arguments=arguments))
    if not (collation := offline.collation_of(trainer.data_collator)):
        return
    collation.config, collation.dtype, collation.video_columns = subject.model.config, model.dtype, shown
    collation.datasets = [trainer.train_dataset, *_datasets.each_of(trainer.eval_dataset)]
    collation.is_rerouted = findings.is_rerouted
    if offline.offline_spec(trainer) is SFT and any(map(has_image_column, findings.rows)) | findings.is_rerouted:
        _warn_of_placeholders_in_the_labels(trainer.data_collator)


def take_the_vision_collator(call: Call) -> object:
    """Shows the constructor an `images` cell in the one row that it looks at, if the datasets have media."""
    trainer, dataset, processor = call.instance, call.get("train_dataset"), call.get("processing_class")
    state_of(trainer).has_trls_collator = is_trls = _leaves_the_data_to_trl(call)
    model = call.get("model")
    may_see_images = isinstance(model, str) or (hasattr(model, "_modules") and Subject(model).sees_images())
    if not is_trls or not may_see_images or not type(dataset).__module__.startswith("datasets."):
        state_of(trainer).has_trls_collator = False
        return call.run()
    findings, datasets = _findings(trainer), [dataset, *_datasets.each_of(call.get("eval_dataset"))]
    findings.rows = [row for each in datasets for row in _datasets.telling_rows(each)]
    if offline.offline_spec(trainer) is not EARLY_DPO:
        may_reroute = processor is None or hasattr(processor, "image_processor")
        look = functools.partial(_see_the_first_row, findings, may_reroute)
        call.set("train_dataset", _datasets.with_a_look_at_the_first_row(dataset, look))
    result = call.run()
    if trainer.train_dataset is call.get("train_dataset"):
        trainer.train_dataset = dataset
    _finish_building(trainer, findings)
    findings.rows = []
    return result


def _refuse_media_among_text(has_a_processor: bool, row: Row) -> bool:
    if _needs_the_vision_collator(row):
        remedy = (
            "The trainer was built before vlfix.apply(), or on rows without media. Apply vlfix first, and give the "
            "training set an `images` column, whose lists may be empty"
            if has_a_processor
            else "Pass the model's processor as processing_class, from AutoProcessor.from_pretrained"
        )
        raise ValueError(f"vlfix: a row has media, and this trainer encodes its rows as plain text. {remedy}.")
    return True


def _check_as_text(dataset: Any, has_a_processor: bool) -> Any:
    check = functools.partial(_refuse_media_among_text, has_a_processor)
    for row in _datasets.telling_rows(dataset):
        check(row)
    return dataset.filter(check) if _datasets.is_a_stream(dataset) else dataset


def keep_media_from_the_tokenizer(call: Call) -> object:
    trainer, has_a_processor = call.instance, hasattr(call.get("processing_class"), "image_processor")
    if not state_of(trainer).has_trls_collator:
        return DECLINED
    if offline.offline_spec(trainer) is EARLY_DPO and has_a_processor:
        return call.get("dataset")
    call.set("dataset", _check_as_text(call.get("dataset"), has_a_processor))
    return DECLINED


def keep_the_media_columns(call: Call, _: None) -> None:
    trainer = call.instance
    if not (collation := offline.collation_of(trainer.data_collator)):
        return
    wanted = ["image", "images", *collation.video_columns]
    wanted += REFERENCE_COLUMNS if getattr(trainer.args, "precompute_ref_log_probs", False) else ()
    wanted += ["tools", "chat_template_kwargs"] if collation.is_rerouted else []
    wanted += ["prompt", "chosen", "rejected", "chat_template_kwargs"] if collation.arguments else []
    trainer._signature_columns = list(dict.fromkeys([*trainer._signature_columns, *wanted]))


def catch_up(model: Module, trainer: Trainer | None) -> None:
    """A trainer that was built before `apply()` has already tokenized its rows."""
    if trainer is None or model is not trainer.model or state_of(trainer).has_trls_collator is not None:
        return
    is_as_text = vars(trainer).get("_is_vision_dataset") is False and not vars(trainer).get("_formatting_func")
    if is_as_text and type(trainer.data_collator).__module__.startswith("trl.") and sees_images(trainer):
        for row in _datasets.telling_rows(trainer.train_dataset):
            _refuse_media_among_text(True, {name: cell for name, cell in row.items() if name != "input_ids"})


FAULT = Fault(
    id=ID,
    kind="wrong",
    trigger="Running SFT, DPO or KTO on images inside messages, on videos, or on DPO's images before TRL 0.29.",
    effect="The model trains on placeholders without their pixels, or the batch crashes.",
    remedy="Each row's media reach the loss. A column that would not, or a cut into media, stops the run.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    stock_runs=(),
    trainers=offline.OFFLINE_NAMES,
    requires=["stored-rows", "image-loading"],
    catch_up=catch_up,
    errors=[
        ErrorPattern(text, inside=IN_AN_OFFLINE_TRAINER, needs_a_traceback=True)
        for text in ("KeyError: 'images'", "Number of images provided (0) does not match number of image placeholders")
    ],
    upstream=["https://github.com/huggingface/trl/issues/5132"],
    fixes=[
        *at_offline(
            "__init__",
            around=take_the_vision_collator,
            place=places.Constructor.MEDIA,
            needs=("train_dataset", "data_collator", "processing_class"),
        ),
        *at_offline("_prepare_dataset", replace=keep_media_from_the_tokenizer, needs=("dataset", "processing_class")),
        *at_offline("_set_signature_columns_if_needed", after=keep_the_media_columns),
        *offline.at_collator(WITH_A_VISION_COLLATOR, around=collate_with_all_media, place=places.Collator.MEDIA),
        *offline.at_collator([EARLY_DPO], around=_early_dpo.collate_with_tickets, place=places.Collator.TICKETS),
        *at_offline("prediction_step", [EARLY_DPO], prepare=_early_dpo.cast_for_an_evaluation, needs=("inputs",)),
        *REDEEM,
    ],
)
