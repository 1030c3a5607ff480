"""TRL scores with a head of its own, on the output of what it takes for the model's backbone.

It applies a `logit_scale` that the model ignores, misses a scale that the model applies, or finds no backbone that
takes images. Such a model is scored from its own logits, for the completion's tokens only.
"""

import functools
import re
import sys
import types
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import announce
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places
from vlfix._seams.models import names_used, submodules, takes
from vlfix._seams.trainers.redeeming import names_media
from vlfix._seams.trainers.specs import GRPO, RLOO
from vlfix._seams.upstream import Module, Tensor, Trainer
from vlfix.patches.runs._fused_forward import UTILS, for_a_copy, has_the_fused_forward

_OWN_HEAD = "_vlfix_scores_with_its_own_head"
_SCALES_THAT_TRL_KNOWS = ("logit_scale", "output_multiplier", "lm_head_multiplier", "logits_scaling")


def _names_round_the_head(model: Module) -> set[str]:
    head = model.get_output_embeddings()
    owners = [module for module in submodules(model) if any(child is head for child in module._modules.values())]
    classes = {cls for owner in (model, *owners) for cls in type(owner).__mro__ if "forward" in vars(cls)}
    methods = [(cls, name) for cls in classes for name in vars(cls) if name == "forward" or "logits" in name]
    return {name for cls, method in methods for name in names_used(cls, method)}


def difference(model: Module) -> str | None:
    """Returns how the model's own head differs from TRL's."""
    if names_media(type(model)) and (model.base_model is model or not names_media(type(model.base_model))):
        return "no backbone of it takes images"
    config, used = model.config.get_text_config(), _names_round_the_head(model)
    settings = {name: value for name, value in vars(config).items() if type(value) in (int, float) and value != 1}
    for name, value in settings.items():
        if name in _SCALES_THAT_TRL_KNOWS and not any(re.search("scal|multiplier", other) for other in used):
            return f"it does not apply `{name}`"
        if name in used and name not in _SCALES_THAT_TRL_KNOWS and re.search("logit.*(scal|multiplier)", name):
            return f"it applies `{name}`"
        if name in used and name == "unpadded_vocab_size" and value < config.vocab_size:
            return f"it cuts its vocabulary to `{name}`"
    return None


def _from_the_logits(output: Any, labels: Tensor, support: Tensor, kept: int, temperature: float) -> Any:
    """Computes what TRL's fused head returns, from the model's own logits."""
    # `labels` is [rows, N], with -100 where a token is not scored. The results are [rows, N - 1].
    import torch

    scores, mask = output.logits[:, -kept - 1 : -1].float() / temperature, labels[:, 1:] != -100
    logps = scores.log_softmax(-1)
    chosen, entropy = (
        logps.gather(2, labels[:, -kept:, None].clamp(min=0))[..., 0],
        torch.special.entr(logps.detach().exp()).sum(2),
    )
    if support is not None:  # the tokens that vLLM could have sampled; -1 pads them
        candidates = support[:, -kept:]
        total = logps.gather(2, candidates.clamp(min=0)).masked_fill(candidates < 0, -1e9).logsumexp(2)
        chosen = chosen - total.where((candidates >= 0).any(2), 0)
    chosen, entropy = (torch.nn.functional.pad(v, (mask.shape[1] - kept, 0)).where(mask, 0) for v in (chosen, entropy))
    fields = {
        "loss": -chosen.sum() / mask.sum().clamp(min=1),
        "log_probs": chosen,
        "entropy": entropy,
        "label_mask": mask,
    }
    return sys.modules[UTILS].FusedCausalLMOutput(**fields, aux_loss=getattr(output, "aux_loss", None))


def score_from_the_models_logits(call: Call) -> object:
    model = call.get("model")
    plain, result = model.forward, call.run()
    if set(call.get("outputs") or ()) <= {"log_probs", "entropy"}:  # all that GRPO and RLOO ask for
        _use_the_models_head(model, plain, call.get("temperature") or 1.0)
    return result


def _use_the_models_head(model: Module, plain: Any, temperature: float) -> None:
    if not (reason := difference(model)):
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
        return _from_the_logits(for_a_copy(plain, model, self)(*args, **kwargs), labels, support, kept, temperature)

    model.forward = types.MethodType(forward, model)


def catch_up(model: Module, trainer: Trainer | None) -> None:
    """Fixes a model to which the trainer's constructor added TRL's head before `apply()`."""
    if trainer is None or _OWN_HEAD in vars(model) or not has_the_fused_forward(model):
        return
    if hasattr(trainer, "_get_per_token_logps_and_entropies"):
        _use_the_models_head(model, model.forward, trainer.temperature)


FAULT = Fault(
    id="fused-head",
    kind="wrong",
    trigger="Training Cohere2-Vision, Inkling, Llama 4 or another model with a head of its own.",
    effect="The loss works out other logits than the model does, or finds no backbone and crashes.",
    remedy="Such a model is scored from its own logits.",
    affects={"trl": ">=1.15"},
    harms=lambda subject: difference(subject.model),
    requires=["dropped-inputs", "prompt-padding"],
    errors=["...OutputWithPast' object has no attribute 'last_hidden_state'"],
    catch_up=catch_up,
    fixes=[
        Wrap(
            f"{UTILS}:add_fused_lm_head",
            trainer=spec.name,
            around=score_from_the_models_logits,
            place=places.FusedHead.OWN_HEAD,
            needs=("model", "temperature", "outputs"),
        )
        for spec in (GRPO, RLOO)
    ],
)
