"""`vlfix.json`: what each checkpoint and saved model was trained with. docs/usage.md gives the format."""

import json
from pathlib import Path

import vlfix
from vlfix._engine.call import Call
from vlfix._engine.messages import announce, is_first_rank, warn
from vlfix._engine.records import Wrap, bookkeeping
from vlfix._engine.report import in_force
from vlfix._engine.selection import status
from vlfix._seams.trainers.parts import is_online_dpo
from vlfix._seams.trainers.specs import is_online
from vlfix._seams.trainers.state import state_of
from vlfix._seams.training import TRAINER
from vlfix._seams.upstream import Trainer

NAME, FORMAT = "vlfix.json", 1


def current_record() -> dict[str, object]:
    report = status()
    versions = {package: version for package, version in report.versions.items() if version}
    return {"format": FORMAT, "versions": {"vlfix": vlfix.__version__} | versions, "fixes": in_force(report)}


def saved_fixes(folder: Path) -> list[str]:
    record = json.loads((folder / NAME).read_bytes())
    if not isinstance(record, dict) or type(record.get("format")) is not int:
        raise ValueError("it names no format")
    if record["format"] > FORMAT:
        raise ValueError(f"it has format {record['format']}, which needs a newer vlfix")
    if not isinstance(fixes := record.get("fixes"), list) or not all(isinstance(name, str) for name in fixes):
        raise ValueError("it has no list of fixes")
    return fixes


def _write_into(folder: Path) -> None:
    try:
        (folder / NAME).write_text(json.dumps(current_record(), indent=2) + "\n")
    except OSError as error:
        warn(f"{folder.name} is saved without its {NAME}: {error}")


def write_beside_the_state(call: Call, result: object) -> object:
    # The trainer saves its state on the right ranks, and before it renames, uploads or rotates the folder.
    folder = Path(call.get("json_path")).parent
    if folder.name.removeprefix("tmp-").startswith("checkpoint-"):
        _write_into(folder)
    return result


def write_beside_the_model(call: Call, result: object) -> object:
    folder = Path(call.get("output_dir") or call.instance.args.output_dir)
    is_a_checkpoint = folder.name.removeprefix("tmp-").startswith("checkpoint-") and call.get("_internal_call")
    if call.instance.args.should_save and folder.is_dir() and not is_a_checkpoint:
        _write_into(folder)
    return result


def _warn_of_a_shared_rollout(trainer: Trainer, folder: Path) -> None:
    path = folder / "trainer_state.json"
    if not is_online(trainer) or is_online_dpo(trainer) or trainer.args.ignore_data_skip or not path.exists():
        return
    accumulated = trainer.args.gradient_accumulation_steps
    period = getattr(trainer.args, "steps_per_generation", None) or accumulated
    period *= getattr(trainer, "num_iterations", 1)
    if json.loads(path.read_bytes()).get("global_step", 0) * accumulated % period:
        warn(
            "this checkpoint was saved between two steps that share a rollout, which it does not hold. The run goes on "
            "with a new one. To resume exactly, make save_steps times gradient_accumulation_steps a multiple of "
            f"{period}."
        )


def compare_on_resuming(call: Call) -> None:
    if not (given := call.get("checkpoint")) or not is_first_rank():
        return
    if not state_of(call.instance).is_first(compare_on_resuming, str(given)):
        return
    folder, now = Path(given), set(in_force(status()))
    _warn_of_a_shared_rollout(call.instance, folder)
    try:
        before = set(saved_fixes(folder))
    except FileNotFoundError:
        return announce(f"{folder.name} has no {NAME}, so the fixes that it was trained with are unknown")
    except (OSError, ValueError, RecursionError) as error:
        return warn(f"the {NAME} of {folder.name} cannot be read, so its fixes are not compared: {error}")
    changes = {"On now, and off then": now - before, "On then, and off now": before - now}
    if told := [f"{label}: {', '.join(sorted(names))}." for label, names in changes.items() if names]:
        warn(f"{folder.name} was trained with other fixes, so the loss may jump. {' '.join(told)}")


RECORD = bookkeeping(
    NAME,
    Wrap("transformers.trainer_callback:TrainerState.save_to_json", after=write_beside_the_state, needs=("json_path",)),
    Wrap(f"{TRAINER}.save_model", after=write_beside_the_model, needs=("output_dir", "_internal_call")),
    Wrap(f"{TRAINER}._load_optimizer_and_scheduler", check=compare_on_resuming, needs=("checkpoint",)),
)
