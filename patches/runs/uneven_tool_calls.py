"""Each rank calls `generate` once more for as long as one of its own rows calls a tool.

Under ZeRO-3 and FSDP that call is a collective, so the job hangs once the ranks need different numbers of turns. They
now agree on each turn, and a rank that has none left joins it with a row that ends at once.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams import errors, places
from vlfix._seams.generate import GENERATE
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.ranks import from_all_ranks, is_in_lockstep
from vlfix._seams.trainers.rollout import FOLLOW_ROLLOUTS, Rollout, current_rollout, rollout_by
from vlfix._seams.trainers.specs import DISTILLATION, GRPO, SEVERAL_RANKS, spec_of


def announce_the_turn(call: Call) -> None:
    rollout = current_rollout(call.instance)
    if rollout and not rollout.is_waiting:
        rollout.turn_parameters = call.parameters.names
        if rollout.agrees_on_turns:
            from_all_ranks(call.instance, ["another turn"])


def _join_a_turn(rollout: Rollout) -> None:
    trainer = rollout.trainer
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    given: dict[str, object] = {
        "prompt_ids": [[tokenizer.eos_token_id] * 2],
        "images": None,
        "multimodal_fields": {},
        "num_generations": 1,
    }
    turn = getattr(trainer, str(spec_of(trainer).method("sampling")))
    turn(**{name: value for name, value in given.items() if name in rollout.turn_parameters})


def begin_to_agree(call: Call) -> None:
    trainer = call.instance
    if rollout := current_rollout(trainer):
        # Without a first turn, a subclass samples in a way of its own.
        rollout.agrees_on_turns = bool(rollout.turn_parameters) and not trainer.use_vllm and is_in_lockstep(trainer)


def wait_for_the_other_ranks(call: Call, result: object) -> object:
    if (rollout := current_rollout(call.instance)) and rollout.agrees_on_turns:
        rollout.is_waiting = True
        while from_all_ranks(call.instance, []):
            acted(__name__)
            _join_a_turn(rollout)
        rollout.agrees_on_turns = rollout.is_waiting = False
    return result


def end_at_once(call: Call) -> None:
    if (rollout := rollout_by(call.instance)) and rollout.is_waiting:
        from transformers import StoppingCriteriaList

        call.set("stopping_criteria", StoppingCriteriaList([lambda ids, *_, **__: ids.new_ones(len(ids)).bool()]))


FAULT = Fault(
    id="uneven-tool-calls",
    kind="crash",
    trigger="Training with tools under ZeRO-3 or FSDP, without vLLM.",
    setting="tools under ZeRO-3 or FSDP",
    effect="The job hangs in the first rollout in which one rank's rows call a tool more often than another's.",
    remedy="A rank that has no turn left joins the others' with a row that ends at once.",
    affects={"trl": ">=1.1"},
    requires=["imageless-rank", "rollout-uneven-ranks"],
    trainers=(GRPO.name, DISTILLATION.name),
    feature=SEVERAL_RANKS,
    errors=[ErrorPattern(errors.UNLIKE_COLLECTIVES, inside=["_tool_call_loop"])],
    fixes=[
        *FOLLOW_ROLLOUTS,
        AtTrainer("sampling", check=announce_the_turn),
        AtTrainer("tools", prepare=begin_to_agree, after=wait_for_the_other_ranks, place=places.Tools.OTHER_RANKS),
        Wrap(GENERATE, prepare=end_at_once, place=places.Generate.WAITING_RANK),
    ],
)
