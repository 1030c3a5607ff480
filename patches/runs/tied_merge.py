"""A tied head shares its weight with the embeddings, and training can part the two.

Merging an adapter of either adds it to both. A head in `modules_to_save` is trained apart, and the saved config still
says that it is tied, so loading puts the embeddings in its place. A tied head is lost the other way round, where only
the text config says so.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams.models import is_model, submodules
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.redeeming import names_media
from vlfix._seams.upstream import Module, Trainer

_KEY = "tie_word_embeddings"


def _ends_of(model: Module) -> tuple[Any, Any] | None:
    """Returns a VLM's embeddings and its head."""
    # In an encoder-decoder, the setting may also scale the logits.
    if not is_model(type(model)) or not names_media(type(model)) or model.config.is_encoder_decoder:
        return None
    try:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return ends if all(hasattr(end, "weight") for end in ends) else None


def _say_whether_tied(model: Module, is_tied: bool) -> None:
    acted(__name__)
    for part in [part for part in submodules(model) if is_model(type(part))]:
        if model.get_input_embeddings() in submodules(part):
            for config in (part.config, part.config.get_text_config()):
                setattr(config, _KEY, is_tied)
            if not is_tied and isinstance(keys := vars(part).get("all_tied_weights_keys"), dict):
                part.all_tied_weights_keys = {name: source for name, source in keys.items() if "lm_head" not in name}


def _merge_it_unscaled(embeddings: Any) -> None:
    """Gemma scales what it looks up. Before 0.18, PEFT adds its adapter after that, and merges it before."""
    scale = getattr(getattr(embeddings, "base_layer", None), "embed_scale", None)
    if scale is not None and hasattr(embeddings, "lora_embedding_A") and not hasattr(embeddings, "_get_embed_scale"):
        acted(__name__)
        embeddings.scaling = {name: value / float(scale) for name, value in embeddings.scaling.items()}


def part_them_first(call: Call) -> None:
    import torch

    if not (ends := _ends_of(model := call.instance.model)):
        return
    _merge_it_unscaled(ends[0])
    layers = [end.get_base_layer() if hasattr(end, "get_base_layer") else end for end in ends]
    is_adapted = any(layer is not end and not end.merged for layer, end in zip(layers, ends, strict=True))
    if is_adapted and layers[0].weight is layers[1].weight:
        weight = layers[1].weight
        layers[1].weight = torch.nn.Parameter(weight.detach().clone(), weight.requires_grad)
        _say_whether_tied(model, False)


def save_what_is_so(call: Call) -> None:
    import torch

    model = call.instance
    if not (ends := _ends_of(model)) or any(end._modules for end in ends):  # an adapter is saved without the config
        return
    embeddings, head = (end.weight for end in ends)
    outer, text = (getattr(config, _KEY, None) for config in (model.config, model.config.get_text_config()))
    are_whole = all(
        type(each.data) is torch.Tensor and each.ndim == 2 and not each.is_meta for each in (embeddings, head)
    )
    will_be_tied = outer if is_loaded_within("transformers", ">=5.0") else text
    if embeddings is head and text and not outer:
        _say_whether_tied(model, True)
    elif embeddings is not head and are_whole and will_be_tied and not embeddings.equal(head.to(embeddings)):
        _say_whether_tied(model, False)


def _trains_one_end_apart(trainer: Trainer, _: object) -> bool:
    ends = _ends_of(Subject.of(trainer).model)
    return ends is not None and (any(end._modules for end in ends) or ends[0].weight is not ends[1].weight)


FAULT = Fault(
    id="tied-merge",
    kind="wrong",
    trigger="Merging or saving a VLM with a tied head, after training its head or its embeddings apart.",
    setting="merging a trained head",
    effect="A merged or saved model with a tied head gives other logits than the trained one.",
    remedy="The head gets a weight of its own before a merge, and the saved config says whether it is tied.",
    affects={"transformers": ">=4.45"},
    harms=lambda subject: Subject.sees_images(subject) and getattr(subject.model.config.get_text_config(), _KEY, True),
    stock_runs=(),
    evidence=_trains_one_end_apart,
    fixes=[
        EachClass("merge_and_unload", target="peft.tuners.tuners_utils:BaseTuner", prepare=part_them_first),
        Wrap("transformers.modeling_utils:PreTrainedModel.save_pretrained", prepare=save_what_is_so),
    ],
)
