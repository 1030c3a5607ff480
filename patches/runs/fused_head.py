"""TRL scores with a head of its own, on the output of what it takes for the model's backbone.

It applies a `logit_scale` that the model ignores, misses a scale that the model applies, or finds no backbone that
takes images. Such a model is scored from its own logits, for the completion's tokens only.
"""

import copy
import functools
import re
import sys
import types
from collections.abc import Collection
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import announce
from vlfix._engine.records import DECLINED, Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._engine.wrappers import strings_in
from vlfix._seams import places
from vlfix._seams.models import beneath_peft, names_used, submodules, takes
from vlfix._seams.trainers.redeeming import names_media
from vlfix._seams.trainers.specs import GRPO, OFFLINE, RLOO, SFT, find_spec
from vlfix._seams.upstream import Module, Tensor, Trainer
from vlfix.patches.runs._fused_forward import UTILS, for_a_copy, has_the_fused_forward

_OUTPUTS = {"log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"}
_OWN_HEAD = "_vlfix_scores_with_its_own_head"
_SCALES = ("logit_scale", "output_multiplier", "lm_head_multiplier", "logits_scaling")
_MUP_SCALE = "logits_mup_width_multiplier"


def _names_round_the_head(model: Module) -> set[str]:
    head = model.get_output_embeddings()
    owners = [module for module in submodules(model) if any(child is head for child in module._modules.values())]
    classes = {cls for owner in (model, *owners) for cls in type(owner).__mro__ if "forward" in vars(cls)}
    methods = [(cls, name) for cls in classes for name in vars(cls) if name == "forward" or "logits" in name]
    return {name for cls, method in methods for name in names_used(cls, method)}


def difference(model: Module, known: Collection[str] = _SCALES, is_cut: bool = False) -> str | None:
    """Returns how the model's own head differs from TRL's, which has the `known` scales and may cut the vocabulary."""
    # Before transformers 5, a VLM's `base_model` may be the VLM itself, so TRL takes its `model`.
    backbone = getattr(model, "model", model) if is_loaded_within("transformers", "<5") else model.base_model
    if names_media(type(model)) and (backbone is model or not names_media(type(backbone))):
        return "no backbone of it takes images"
    config, used = model.config.get_text_config(), _names_round_the_head(model)
    settings = {name: value for name, value in vars(config).items() if type(value) in (int, float) and value != 1}
    for name, value in settings.items():
        if name in known and not any(re.search("scal|multiplier", other) for other in used):
            return f"it does not apply `{name}`"
        if name in used and name not in known and (name in _SCALES or re.search("logit.*(scal|multiplier)", name)):
            return f"it applies `{name}`"
        if name in used and name == "unpadded_vocab_size" and value < config.vocab_size and not is_cut:
            return f"it cuts its vocabulary to `{name}`"
    return None


def _from_the_logits(
    output: Any, labels: Tensor, support: Tensor, kept: int, temperature: float, outputs: Collection[str]
) -> Any:
    """Computes what TRL's fused head returns, from the model's own logits."""
    # `labels` is [rows, N], with -100 where a token is not scored. The results are [rows, N - 1].
    import torch

    scores, mask = output.logits[:, -kept - 1 : -1].float() / temperature, labels[:, 1:] != -100
    logps, targets = scores.log_softmax(-1), labels[:, -kept:]
    chosen = logps.gather(2, targets[..., None].clamp(min=0))[..., 0]
    if support is not None:  # the tokens that vLLM could have sampled; -1 pads them
        candidates = support[:, -kept:]
        total = logps.gather(2, candidates.clamp(min=0)).masked_fill(candidates < 0, -1e9).logsumexp(2)
        chosen = chosen - total.where((candidates >= 0).any(2), 0)
    measures = {
        "entropy": lambda: torch.special.entr(logps.detach().exp()).sum(2),
        "log_sum_sq_probs": lambda: (2 * logps.detach()).logsumexp(2),
        "mean_logits": lambda: scores.detach().mean(2),
        "is_top1": lambda: scores.argmax(2) == targets,
    }
    fields = {"log_probs": chosen} | {name: measures[name]() for name in measures.keys() & {"entropy", *outputs}}
    fields = {
        name: torch.nn.functional.pad(value, (mask.shape[1] - kept, 0)).masked_fill(~mask, 0)
        for name, value in fields.items()
    }
    fields |= {"loss": -fields["log_probs"].sum() / mask.sum().clamp(min=1), "label_mask": mask}
    return sys.modules[UTILS].FusedCausalLMOutput(**fields, aux_loss=getattr(output, "aux_loss", None))


def score_from_the_models_logits(call: Call) -> object:
    model, outputs = call.get("model"), call.get("outputs") or ()
    plain, result = model.forward, call.run()
    if set(outputs) <= _OUTPUTS:
        _use_the_models_head(model, plain, call.get("temperature") or 1.0, outputs)
    return result


def keep_the_models_loss(call: Call) -> object:
    """Declines SFT's chunked loss of TRL 1.4 to 1.14, which is the model's own but for its head."""
    model, known = call.get("model"), strings_in(call.original) & set(_SCALES)
    if not names_media(type(model)) or not (reason := difference(model, known)):
        return DECLINED
    acted(__name__)
    setattr(model, _OWN_HEAD, True)
    announce(f"a {type(model).__name__} is trained with loss_type='nll', since {reason}")
    return None


def expect_the_models_loss(call: Call, _: None) -> None:
    trainer, model = call.instance, beneath_peft(call.instance.model)
    if trainer.args.loss_type == "chunked_nll" and _OWN_HEAD in vars(model):
        trainer.args = copy.copy(trainer.args)  # the caller may use theirs again
        trainer.args.loss_type = "nll"
        # TRL sets this weight in the config, of which the model took a copy when it was built.
        if "router_aux_loss_coef" in vars(model):
            model.router_aux_loss_coef = model.config.get_text_config().router_aux_loss_coef


def _use_the_models_head(model: Module, plain: Any, temperature: float, outputs: Collection[str]) -> None:
    knows_more = is_loaded_within("trl", ">=1.21")
    if not (reason := difference(model, (*_SCALES, _MUP_SCALE) if knows_more else _SCALES, is_cut=knows_more)):
        return
    setattr(model, _OWN_HEAD, True)
    announce(f"a {type(model).__name__} is scored from its own logits, since {reason}")
    fused = model.forward

    @functools.wraps(type(model).forward)
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        is_plain = all(kwargs.get(name) is None for name in ("shift_labels", "score_ids", "num_items_in_batch"))
        if not kwargs.get("fused_lm_head") or not is_plain:
            return for_a_copy(fused, model, self)(*args, **kwargs)
        acted(__name__)
        labels, support = kwargs.pop("labels"), kwargs.pop("support_ids", None)
        kept = labels.shape[1] - max(int((labels != -100).any(0).long().argmax()), 1)
        kwargs = {name: value for name, value in kwargs.items() if name != "fused_lm_head"} | {"use_cache": False}
        kwargs |= {"logits_to_keep": kept + 1} if takes(type(model), "forward", "logits_to_keep") else {}
        return _from_the_logits(
            for_a_copy(plain, model, self)(*args, **kwargs), labels, support, kept, temperature, outputs
        )

    model.forward = types.MethodType(forward, model)


def catch_up(model: Module, trainer: Trainer | None) -> None:
    """Fixes a model to which the trainer's constructor added TRL's head before `apply()`."""
    if trainer is None or _OWN_HEAD in vars(model) or not has_the_fused_forward(model):
        return
    if hasattr(trainer, "_get_per_token_logps_and_entropies"):
        _use_the_models_head(model, model.forward, trainer.temperature, ())
    elif (spec := find_spec(trainer)) and not spec.is_online:
        _use_the_models_head(model, model.forward, 1.0, _OUTPUTS)


FAULT = Fault(
    id="fused-head",
    kind="wrong",
    trigger="Training Cohere2-Vision, Inkling, Llama 4 or another model with a head of its own.",
    effect="The loss works out other logits than the model does, or finds no backbone and crashes.",
    remedy="Such a model is scored from its own logits.",
    affects={"trl": ">=1.4"},
    harms=lambda subject: difference(subject.model),
    requires=["dropped-inputs", "prompt-padding"],
    errors=["...OutputWithPast' object has no attribute 'last_hidden_state'"],
    catch_up=catch_up,
    fixes=[
        *(
            Wrap(
                f"{UTILS}:add_fused_lm_head",
                trainer=name,
                around=score_from_the_models_logits,
                place=places.FusedHead.OWN_HEAD,
                needs=("model", "temperature", "outputs"),
                only_on={"trl": ">=1.15"},
            )
            for name in (GRPO.name, RLOO.name, *OFFLINE)
        ),
        Wrap(
            f"{SFT.module}:_patch_chunked_ce_lm_head",
            trainer=SFT.name,
            replace=keep_the_models_loss,
            needs=("model",),
            only_on={"trl": "<1.15"},
        ),
        Wrap(
            f"{SFT.module}:{SFT.name}.__init__",
            trainer=SFT.name,
            after=expect_the_models_loss,
            place=places.Constructor.OWN_HEAD,
            only_on={"trl": "<1.15"},
        ),
    ],
    stock_runs=[{"trl": ">=1.15"}],
)
