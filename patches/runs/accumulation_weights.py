"""`Trainer` leaves it to the model to divide a micro-batch's loss by the whole step's number of tokens.

Many VLMs take a mean over the micro-batch instead, so a token of a short answer counts for more than one of a long
answer. DPO and KTO do the same with their rows. Each such mean is now weighed by its share of the step. Where the
shares are equal, that weight is exactly 1.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.disabled import disable
from vlfix._engine.records import EachClass, Fault, Wrap
from vlfix._engine.wrappers import home_of, reachable, stock_function
from vlfix._seams import places
from vlfix._seams.context import context
from vlfix._seams.models import beneath_peft, class_of, is_built_in, names_used
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.ranks import from_all_ranks
from vlfix._seams.trainers.redeeming import names_media
from vlfix._seams.trainers.specs import OFFLINE, SFT, SPECS, find_spec
from vlfix._seams.trainers.state import once_per_trainer, state_of
from vlfix._seams.training import TRAINER
from vlfix._seams.upstream import Module, Tensor, Trainer

ID = "accumulation-weights"
_COUNT = "num_items_in_batch"
_KEEPING_THE_LOSS = {"transformers", "accelerate", "torch", "vlfix", "functools", "None"}
"""The homes of wrappers that leave a model's loss as it is."""
_TAKING_THE_COUNT = {"trl", "liger_kernel"}
_OF_THE_TRAINER = {
    **{
        name: {"transformers": ">=4.48"}
        for name in ("compute_loss_func", "label_smoother", "model_accepts_loss_kwargs")
    },
    "current_gradient_accumulation_steps": {"transformers": ">=4.56"},
}
_OF_THE_STEP = ("training_step", "get_batch_samples", "_compute_loss", "get_batch_loss_metrics")


@dataclass
class Means:
    """The latest tensor that is known to be the mean loss of this micro-batch, times a number."""

    loss: Any = None
    version: int = 0
    times: int = 1
    output: Any = None
    of_the_model: Any = None
    """A copy of the model's own mean, which `Trainer` may go on to change in place."""
    sizes: Any = None
    """What each row counts for, by the inputs that came closest to the model."""

    def note(self, loss: Tensor | None, times: int = 1) -> None:
        self.loss, self.version, self.times = loss, getattr(loss, "_version", 0), times


def _forward_owner(model: Module) -> type:
    return next(cls for cls in class_of(model).__mro__ if "forward" in vars(cls))


def _packages_round_forward(model: Module) -> set[str]:
    functions = [each for each in reachable(model.forward, model) if inspect.isfunction(each)]
    return {str(function.__globals__.get("__name__")).partition(".")[0] for function in functions}


@functools.cache
def _ignores_the_count(cls: type) -> bool:
    """Says whether a `forward` works out a loss itself, and hands that none of its other keywords."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(stock_function(vars(cls)["forward"]))))
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    losses = [
        call
        for call in calls
        if getattr(call.func, "attr", getattr(call.func, "id", "")) in ("loss_function", "CrossEntropyLoss")
    ]
    return bool(losses) and not any(keyword.arg in (None, _COUNT) for call in losses for keyword in call.keywords)


def _counts_rows(trainer: Trainer) -> bool:
    return (spec := find_spec(trainer)) is not None and spec.name in OFFLINE and spec is not SFT


def _has_the_stock_step(trainer: Trainer) -> bool:
    def is_stock(cls: type, name: str) -> bool:
        is_a_librarys = home_of(vars(cls)[name]).partition(".")[0] in ("transformers", "trl")
        return is_a_librarys or (name == "training_step" and {"super", name} <= names_used(cls, name))

    methods = [(cls, name) for cls in type(trainer).__mro__ for name in _OF_THE_STEP if name in vars(cls)]
    config = getattr(trainer.accelerator, "parallelism_config", None)
    is_spread = any(getattr(config, f"{kind}_size", 1) > 1 for kind in ("cp", "sp", "tp"))
    return all(is_stock(*each) for each in methods) and not is_spread and "compute_loss" not in vars(trainer)


def _has_the_models_loss(trainer: Any, model: Module) -> bool:
    if (
        trainer.compute_loss_func
        or trainer.label_smoother
        or getattr(trainer, "loss_is_scaled_for_ga", None) is not None
    ):
        return False
    keywords = inspect.getfullargspec(stock_function(vars(_forward_owner(model))["forward"])).varkw
    is_turned_off = getattr(model, "accepts_loss_kwargs", bool(keywords)) and not trainer.model_accepts_loss_kwargs
    is_its_own = "_loss_function" in vars(model)
    return not (is_turned_off or is_its_own) and _packages_round_forward(model) <= _KEEPING_THE_LOSS | _TAKING_THE_COUNT


@once_per_trainer
def _can_be_weighed(trainer: Trainer) -> bool:
    model = beneath_peft(trainer.accelerator.unwrap_model(trainer.model))
    if not is_built_in(cls := _forward_owner(model)) or not names_media(cls) or not hasattr(model, "generate"):
        return False
    if model.config.is_encoder_decoder or not _has_the_stock_step(trainer):
        return False
    return _counts_rows(trainer) or _has_the_models_loss(trainer, model)


@once_per_trainer
def _drops_labels_on_padding(trainer: Trainer) -> bool:
    """Gemma 3 and older LLaVAs take their mean over the labels that the attention mask keeps."""
    model = beneath_peft(trainer.accelerator.unwrap_model(trainer.model))
    has_its_own_loss = _packages_round_forward(model) <= _KEEPING_THE_LOSS
    return has_its_own_loss and "shift_attention_mask" in names_used(_forward_owner(model), "forward")


def _sizes_of(trainer: Trainer, batch: Any) -> Tensor | None:
    """Returns what each row counts for: 1, or the number of its tokens that are predicted."""
    import torch

    names = ("input_ids", "prompt_input_ids") if _counts_rows(trainer) else ("labels",)
    ids = next((batch[name] for name in names if name in batch), None) if isinstance(batch, Mapping) else None
    if not torch.is_tensor(ids) or ids.ndim != 2 or "shift_labels" in batch:
        return None
    if _counts_rows(trainer):
        return ids.new_ones(len(ids)).to(trainer.accelerator.device)
    is_predicted, mask = ids != -100, batch.get("attention_mask")
    if getattr(mask, "shape", None) == ids.shape and _drops_labels_on_padding(trainer):
        is_predicted &= mask != 0
    return is_predicted[:, 1:].sum(1).to(trainer.accelerator.device)


def _ranks_in_the_mean(trainer: Trainer) -> int:
    """Unless `average_tokens_across_devices` is set, each rank is meant to take its own mean."""
    is_across = not _counts_rows(trainer) and trainer.args.average_tokens_across_devices
    return trainer.accelerator.num_processes if is_across else 1


def measure_the_step(call: Call, result: Any) -> object:
    import torch

    trainer, (batches, counted) = call.instance, result
    state_of(trainer).step_size = None
    if state_of(trainer).counts_hold is False:
        return result
    replicas = max(trainer.args.n_gpu, 1)  # of `DataParallel`
    is_split = trainer.args.gradient_accumulation_steps * _ranks_in_the_mean(trainer) * replicas > 1
    # Older releases also count each row's first label, which nothing predicts.
    is_recounted = home_of(trainer.compute_loss) == SFT.module and torch.is_tensor(counted) and replicas == 1
    sizes = [
        of_a_batch
        for batch in batches
        if (is_split or is_recounted) and (of_a_batch := _sizes_of(trainer, batch)) is not None
    ]
    if not sizes or len(sizes) < len(batches) or not _can_be_weighed(trainer):
        return result
    state_of(trainer).counted = torch.stack([row_sizes.sum() for row_sizes in sizes])
    total = torch.cat(sizes).sum()
    total = trainer.accelerator.gather(total).sum() if _ranks_in_the_mean(trainer) > 1 else total
    state_of(trainer).step_size = (total, len(batches)) if is_split else None
    if replicas > 1 and torch.is_tensor(counted) and counted.numel() == 1:
        acted(__name__)  # `DataParallel` runs only as many replicas as its shortest input has rows
        return batches, (counted / replicas).expand(replicas)
    if not is_recounted:
        return result
    acted(__name__, total.to(counted) != counted)
    return batches, total.to(counted)


def _see_the_models_loss(trainer: Trainer, means: Means, _: Module, __: object, kwargs: Any, output: Any) -> None:
    model = beneath_peft(trainer.accelerator.unwrap_model(trainer.model))
    is_unwrapped = _packages_round_forward(model) <= _KEEPING_THE_LOSS
    is_a_mean = kwargs.get(_COUNT) is None or (is_unwrapped and _ignores_the_count(_forward_owner(model)))
    if kwargs.get("labels") is not None and isinstance(output, Mapping):
        means.output, means.sizes = output, means.sizes if _counts_rows(trainer) else _sizes_of(trainer, kwargs)
        means.note(output.get("loss") if is_a_mean else None)
        means.of_the_model = None if means.loss is None else means.loss.clone()


def _run_and_follow(call: Call, means: Means) -> Any:
    """Runs one class's `compute_loss`, and notes its result where a library has made that of a mean."""
    trainer, owner = call.instance, call.seam.owner
    means.sizes = _sizes_of(trainer, call.args[2]) if _counts_rows(trainer) and len(call.args) > 2 else means.sizes
    result = call.run()
    loss, is_counted = result[0] if isinstance(result, tuple) else result, call.get(_COUNT) is not None
    if f"{owner.__module__}:{owner.__name__}" == TRAINER and loss is means.loss:
        means.note(loss, _ranks_in_the_mean(trainer) if is_counted and trainer.model_accepts_loss_kwargs else 1)
    elif any((owner.__module__, owner.__name__) == (spec.module, spec.name) for spec in SPECS if not spec.is_online):
        if _counts_rows(trainer):
            means.note(loss)
        elif "log_probs" in (means.output or ()):  # from the fused head
            means.note(None if is_counted else loss)
    return result


def _balancing_term(trainer: Trainer, output: Any) -> Tensor | None:
    if _counts_rows(trainer) or not hasattr(balancing := getattr(output, "aux_loss", None), "grad_fn"):
        return None
    config = trainer.accelerator.unwrap_model(trainer.model).config.get_text_config()
    return balancing * vars(trainer).get("router_aux_loss_coef", getattr(config, "router_aux_loss_coef", 0.0))


def _equals_the_mean(loss: Any, means: Means, balancing: Tensor | None) -> Tensor | None:
    """Says, on the device, whether a subclass's loss has the value of the fused head's mean, as a copy of TRL's has."""
    import torch

    if not torch.is_tensor(loss) or loss.ndim or means.of_the_model is None or "label_mask" not in means.output:
        return None
    mean = -means.output.log_probs.sum() / means.output.label_mask.sum().clamp(min=1)
    return torch.isclose(loss, (mean if balancing is None else mean + balancing).to(loss), rtol=1e-6, atol=0)


def _weighed(
    trainer: Any, loss: Tensor, sizes: Tensor, means: Means, balancing: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the loss with its weight, and that weight."""
    import torch

    total, micro_batches = cast(tuple[Tensor, int], state_of(trainer).step_size)
    # `training_step` divides the loss, unless it counts on the model to have done so.
    divisor = getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
    divisor = 1 if trainer.model_accepts_loss_kwargs and not _counts_rows(trainer) else divisor
    size, times = sizes.sum(), means.times
    if loss.ndim:  # each replica of `DataParallel` has taken a mean, and `training_step` takes the mean of those
        size = torch.stack([on_one_gpu.sum() for on_one_gpu in sizes.chunk(trainer.args.n_gpu)]) * len(loss)
        loss, times = means.of_the_model, 1
    weight = (size * divisor * _ranks_in_the_mean(trainer) / (total.clamp(min=1) * times)).to(loss)
    if balancing is None:
        return loss * weight, weight
    return loss * weight + (divisor / micro_batches - weight * times) * balancing.to(loss), weight  # it stays a mean


def _counts_hold(trainer: Trainer, sizes: Tensor | None) -> Tensor | bool:
    """Says whether the model has seen what was counted for the step. A subclass may mask the labels after that.

    The first micro-batch decides for the whole run, and for all ranks. After it, the answer stays on the device.
    """
    state = state_of(trainer)
    holds: Any = sizes is None or (cast(Tensor, state.counted) == sizes.sum()).any()
    if state.counts_hold is None and not all(from_all_ranks(trainer, [bool(holds)])):
        state.counts_hold, state.step_size = False, None
        disable(ID, "the trainer changes the labels or the rows after they have been counted")
    else:
        state.counts_hold = holds if state.counts_hold is None else holds & state.counts_hold
    return state.counts_hold


def weigh_by_its_share(call: Call) -> object:
    trainer: Any = call.instance
    if context.means is not None:
        return _run_and_follow(call, context.means)
    step = vars(trainer).get("_vlfix") and state_of(trainer).step_size
    if not step or len(call.args) < 3:  # `training_step` passes these two by position, whatever a subclass calls them
        return call.run()
    if not (model := call.args[1]).training or (sizes := _sizes_of(trainer, call.args[2])) is None:
        return call.run()
    watch = functools.partial(_see_the_models_loss, trainer, means := Means())
    with context.having(means=means), model.register_forward_hook(watch, with_kwargs=True):
        loss = _run_and_follow(call, means)
    if (holds := _counts_hold(trainer, means.sizes)) is False:
        return loss
    balancing = _balancing_term(trainer, means.output)
    if loss is not means.loss or loss._version != means.version:
        if call.get(_COUNT) is not None or (is_the_mean := _equals_the_mean(loss, means, balancing)) is None:
            return loss  # a subclass has made something else of it
        holds, means = is_the_mean & holds, Means()
    weighed, weight = _weighed(trainer, loss, sizes, means, balancing)
    acted(__name__, holds & (weight != 1))
    return weighed if holds is True else weighed.where(holds, loss)


def _has_unequal_means(trainer: Trainer, micro_batches: Sequence[Any]) -> bool:
    """Says whether this step's micro-batches differ in size, and yet each takes a mean of its own."""
    sizes = [
        int(row_sizes.sum()) for inputs, _ in micro_batches if (row_sizes := _sizes_of(trainer, inputs)) is not None
    ]
    sizes = from_all_ranks(trainer, sizes) if _ranks_in_the_mean(trainer) > 1 else sizes
    has_its_attributes = all(hasattr(trainer, name) for name in _OF_THE_TRAINER)
    if len(set(sizes)) < 2 or (has_its_attributes and not _can_be_weighed(trainer)):
        return False
    model = beneath_peft(trainer.accelerator.unwrap_model(trainer.model))
    is_counted = all(count is not None for _, count in micro_batches) and not _counts_rows(trainer)
    return not is_counted or (
        _packages_round_forward(model) <= _KEEPING_THE_LOSS and _ignores_the_count(_forward_owner(model))
    )


FAULT = Fault(
    id=ID,
    kind="wrong",
    trigger="Fine-tuning Qwen-VL, Gemma or another VLM on labels, with gradient accumulation or on several GPUs.",
    setting="SFT with gradient accumulation",
    effect="Each micro-batch counts the same, however few tokens it has, so the gradient depends on the split.",
    remedy="Each micro-batch's loss is weighed by its share of the step.",
    affects={"transformers": ">=4.48"},
    harms=Subject.sees_images,
    requires=["accumulation-scale"],
    stock_runs=(),
    evidence=_has_unequal_means,
    upstream=["https://github.com/huggingface/transformers/issues/37766"],
    fixes=[
        Wrap(f"{TRAINER}.get_batch_samples", after=measure_the_step, attributes=_OF_THE_TRAINER),
        EachClass(
            "compute_loss",
            target=TRAINER,
            around=weigh_by_its_share,
            place=places.Loss.ACCUMULATION,
        ),
    ],
)
