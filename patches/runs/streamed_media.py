"""accelerate reads a stream on one rank, and cuts every tensor of a batch to the number of its rows.

Pixels have an entry for each image, tile or patch, so most of them are cut off. Each rank now collates its own batches.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams import errors
from vlfix._seams.errors import IN_AN_OFFLINE_TRAINER
from vlfix._seams.subject import Subject
from vlfix._seams.towers import kinds_taken
from vlfix._seams.trainers.offline import collation_of
from vlfix._seams.trainers.parts import bare_model


def leave_the_batches_whole(call: Call) -> None:
    import torch

    trainer = call.instance
    evaluated = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
    datasets = [*call.by_name().values(), trainer.train_dataset, *evaluated]
    has_a_stream = any(isinstance(each, torch.utils.data.IterableDataset) for each in datasets)
    if not has_a_stream or not kinds_taken(bare_model(trainer)):
        return
    loading = trainer.accelerator.dataloader_config
    # On one rank the batches stay the same. On several, their order may not, so other collators are left alone.
    may_change = trainer.accelerator.num_processes == 1 or collation_of(trainer.data_collator)
    if may_change and loading.dispatch_batches is None:
        acted(__name__)
        loading.dispatch_batches = False


FAULT = Fault(
    id="streamed-media",
    kind="crash",
    trigger="Training on an IterableDataset whose rows have several images, tiles or patches.",
    setting="streaming",
    effect="The batch loses most of its pixels, and the model refuses it.",
    remedy="Unless dispatch_batches is set, each rank collates its own batches.",
    affects={"transformers": ">=4.45"},
    harms=Subject.sees_images,
    stock_runs=(),
    errors=[
        ErrorPattern(
            errors.IMAGE_TOKENS,
            inside=["trainer.py:_inner_training_loop"],
            near=IN_AN_OFFLINE_TRAINER,
            needs_a_traceback=True,
        )
    ],
    upstream=["https://github.com/huggingface/trl/issues/3121"],
    fixes=[
        Wrap(f"transformers.trainer:Trainer.get_{kind}_dataloader", check=leave_the_batches_whole)
        for kind in ("train", "eval", "test")
    ],
)
