"""How the trainer's processor differs from the one that vLLM loads from the model's folder."""

from typing import Any

from vlfix._seams.trainers.adapters import bare_model, state_of


def per_call(trainer: Any) -> dict[str, Any]:
    """The picture settings among the trainer's `chat_template_kwargs`."""
    given = dict(getattr(trainer, "chat_template_kwargs", None) or {})
    given |= given.get("processor_kwargs") or {}
    given |= given.get("images_kwargs") or {}
    return {name: value for name, value in given.items() if name in _names(trainer.processing_class.image_processor)}


def _names(image_processor: Any) -> set[str]:
    options = getattr(getattr(image_processor, "valid_kwargs", None), "__annotations__", ())
    return {name for name in (*options, *image_processor.to_dict()) if not name.endswith(("_class", "_type"))}


def own_settings(trainer: Any) -> dict[str, Any]:
    notes = state_of(trainer).notes
    if "vllm-settings" not in notes:
        ours = trainer.processing_class.image_processor
        saved = type(ours).from_pretrained(bare_model(trainer).name_or_path).to_dict()
        changed = {name: value for name, value in ours.to_dict().items() if value != saved.get(name)}
        notes["vllm-settings"] = {name: value for name, value in changed.items() if name in _names(ours)}
    return {**notes["vllm-settings"], **per_call(trainer)}
