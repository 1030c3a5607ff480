"""TRL ends a completion only at the tokenizer's EOS, and many checkpoints end a turn with another token.

The rollout runs on past the turn, and the loss trains on the rest. Here `generate` stops at any of them. TRL is shown
its own EOS in that place, so that its masks and counts are right, and the real one goes back before any scoring.
"""

from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.messages import announce, warn
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.generate import GENERATE, STOP_TOKENS, with_settings
from vlfix._seams.models import Tensor
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.adapters import BATCHED, AtTrainer, bare_model, state_of
from vlfix._seams.trainers.rollout import Rollout, at_sampling, current_rollout, rollout_by

_STOPS, _SWAPS = "stop-tokens", "stop-tokens swapped"


def _listed(ids: Any) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _own_eos(trainer: Any) -> int:
    return int(getattr(trainer.processing_class, "tokenizer", trainer.processing_class).eos_token_id)


def note_the_stop_tokens(call: Call) -> None:
    """Now, since the trainer overrides the model's generation config while it samples."""
    trainer, notes = call.instance, state_of(call.instance).notes
    chosen = (getattr(trainer.args, "generation_kwargs", None) or {}).get("eos_token_id")
    declared = getattr(getattr(bare_model(trainer), "generation_config", None), "eos_token_id", None)
    stops = _listed(chosen) or list(dict.fromkeys([_own_eos(trainer), *_listed(declared)]))
    notes[_STOPS], notes[_SWAPS] = [], {}
    if stops == [_own_eos(trainer)] or getattr(trainer, "rollout_func", None):
        return
    if not getattr(trainer, "tools", None):
        notes[_STOPS] = stops
    elif state_of(trainer).is_first("stop-tokens told"):
        warn(f"with tools, this TRL ends a turn only at the tokenizer's EOS, of {stops}. Make it a turn's last token.")


def stop_at_any(rollout: Rollout, call: Call) -> None:
    stops = state_of(rollout.trainer).notes.get(_STOPS)
    if stops and _listed(call.get("generation_config").eos_token_id) == [_own_eos(rollout.trainer)]:
        with_settings(call, eos_token_id=stops)
        if state_of(rollout.trainer).is_first("stop-tokens told"):
            announce(f"completions end at any of the checkpoint's stop tokens, {stops}")


def show_the_usual_one(call: Call, sequences: Tensor) -> Tensor:
    rollout, prompts = rollout_by(call.instance), call.get("input_ids")
    if rollout is None or prompts is None or not (stops := state_of(rollout.trainer).notes.get(_STOPS)):
        return sequences
    start, swaps, eos = prompts.shape[1], state_of(rollout.trainer).notes[_SWAPS], _own_eos(rollout.trainer)
    shown = sequences.clone()
    for row, ids in enumerate(sequences[: len(rollout.rows), start:].tolist()):
        place = next((place for place, token in enumerate(ids) if token in (*stops, eos)), None)
        if place is not None and ids[place] != eos:
            swaps[row], shown[row, start + place] = (place, ids[place]), eos
    return shown


def _restored(trainer: Any, ids: Tensor, kept: int) -> Tensor:
    swaps = state_of(trainer).notes.get(_SWAPS)
    ids = ids.clone() if swaps else ids
    for row, (place, token) in (swaps or {}).items():
        ids[row, place - kept] = token
    return ids


def restore_for_scoring(call: Call) -> None:
    if (rollout := current_rollout(call.instance)) and len(call.get("input_ids")) == len(rollout.rows):
        call.set("input_ids", _restored(call.instance, call.get("input_ids"), call.get("logits_to_keep")))


def restore_for_rewards(call: Call) -> None:
    if swaps := state_of(call.instance).notes.get(_SWAPS):
        rows = enumerate(call.get("completion_ids_list"))
        call.set("completion_ids_list", [[*ids[:-1], swaps[row][1]] if row in swaps else ids for row, ids in rows])


def restore_for_the_loss(call: Call, batch: dict[str, Any]) -> dict[str, Any]:
    batch["completion_ids"] = _restored(call.instance, batch["completion_ids"], batch["completion_ids"].shape[1])
    return batch


def _has_other_stops(subject: Subject) -> bool:
    declared = _listed(subject.model.generation_config.eos_token_id)
    return bool(set(declared) - {subject.tokenizer.eos_token_id}) if subject.tokenizer else len(declared) > 1


FAULT = Fault(
    id="stop-tokens",
    kind="wrong",
    trigger="Training a checkpoint that ends a turn with a token other than its tokenizer's EOS, such as Gemma3.",
    effect="Completions run on past the end of the turn, and the loss trains on what follows.",
    remedy="A completion ends at any stop token of the checkpoint, or at those of generation_kwargs.",
    affects={"trl": ">=0.20,<1.14.2"},
    harms=_has_other_stops,
    trainers=BATCHED,
    upstream=["https://github.com/huggingface/trl/issues/7039"],
    fixes=[
        AtTrainer("rollout", check=note_the_stop_tokens, after=restore_for_the_loss, order=2),
        *at_sampling(stop_at_any, STOP_TOKENS),
        Wrap(GENERATE, after=show_the_usual_one, order=-STOP_TOKENS),
        AtTrainer("scoring", prepare=restore_for_scoring, order=3),
        AtTrainer("rewards", prepare=restore_for_rewards, order=1, needs=("completion_ids_list",)),
    ],
)
