"""docs/models.md, from the census's results."""

from collections import Counter
from typing import Any

from vlfix._lab.verdicts import CRASH, NOT_RUN, REFUSED, RIGHT, WRONG

from .. import provenance
from ..markdown import NOTICE, table
from . import POPULAR, STACKS, further, load, verdict

_METHOD = """\
`make census` builds each architecture in transformers' image-text-to-text mapping tiny, with its real processor class.
It takes a step of a stock `GRPOTrainer` with checkpointing on, in fp32 on a CPU, and compares the log-probs of the
rollout and of the loss, and each weight's gradient, with one sample at a time and checkpointing off. A gap of 0.001 is
wrong, and so is a NaN. Where stock is right, the patched step must have its bits, and TRL's own pixels in its batch.

Both steps are judged against the stock model. Only where stock is wrong even on one sample does the reference get a
fix, and `vlfix/_lab/steps/cases.py` names each such family and fault. A refusal or a crash with vlfix fails the census
unless `matrix/census/__init__.py` lists it, with its message. A family's verdict is that of its worst case:

| Case | Also has |
| --- | --- |
| one image | Rows with the same ids and different images |
| unequal images | Left padding, and reentrant checkpointing |
| several images | Left padding, LoRA in the text model and the tower, and a reference model |
| a text-only row | Left padding, LoRA, and reentrant checkpointing |

A case is not run where the family cannot take its rows even one at a time. TRL 0.20 takes exactly one image a row, so
there the last two cases are refused, and are left out of the verdicts.

The case of unequal images then runs again with the speed-ups, in one micro-batch. Its gradient must be within 1e-5 of
the one without them."""


_KINDS_OF_DATA = {
    "one image": "One image a row",
    "unequal images": "Unequal images and prompts",
    "several images": "Several images, LoRA",
    "a text-only row": "Some rows without images",
}


def _without_known_limits(entry: dict[str, Any], trl: str | None) -> dict[str, Any]:
    if "cases" not in entry or trl != "0.20.0":
        return entry
    cases = entry["cases"].items()
    return entry | {
        "cases": {
            n: case for n, case in cases if case["patched"] != REFUSED or "TRL 0.20" not in case["patched detail"]
        }
    }


def _cell(entry: dict[str, Any] | None) -> str:
    if entry is None or "cases" not in entry:
        return "not built" if entry else ""
    stock, patched = verdict(entry, "stock"), verdict(entry, "patched")
    return f"{stock} → {patched if patched == RIGHT else f'**{patched}**'}"


def results() -> dict[str, dict[str, dict[str, Any]]]:
    return {str(s): {name: _without_known_limits(entry, s.trl) for name, entry in load(s).items()} for s in STACKS}


def _by_kind(entry: dict[str, Any]) -> list[str]:
    """Returns a family's cell for each kind of data."""
    cells = []
    for case in map(entry["cases"].get, _KINDS_OF_DATA):
        if case is None:
            cells.append("")
        elif case["stock"] == case["patched"]:
            cells.append({RIGHT: "right on stock", NOT_RUN: NOT_RUN}.get(case["stock"], f"**still a {case['stock']}**"))
        else:
            cells.append(f"**{case['stock']}** → {case['patched']}")
    return cells


def _popular(entries: dict[str, dict[str, Any]]) -> str:
    rows = [(name, *_by_kind(entries[key])) for key, name in POPULAR.items() if "cases" in entries.get(key, {})]
    return table(("Family", *_KINDS_OF_DATA.values()), rows)


def _counts_by_kind(entries: dict[str, dict[str, Any]]) -> str:
    rows = []
    for name, kind in _KINDS_OF_DATA.items():
        cases = [case for entry in entries.values() if (case := entry.get("cases", {}).get(name))]
        stock, patched = (Counter(case[side] for case in cases) for side in ("stock", "patched"))
        rows += [(kind, *(f"{stock[v]} → {patched[v]}" for v in (RIGHT, REFUSED, CRASH, WRONG)))] * bool(cases)
    return table(("All families, by data", "Right", "Refused", "Crash", "Silently wrong"), rows)


def front_table() -> str:
    """Returns the README's table: the popular families on the newest stack."""
    stack = STACKS[0]
    entries = load(stack)
    earlier = "" if provenance.is_current(*entries.values()) else " It was measured on an earlier commit."
    return (
        f"{_popular(entries)}\n\nEach cell is one GRPO step of a tiny model of that architecture, on transformers "
        f"{stack.transformers} with TRL {stack.trl}: stock, then with vlfix. The second and the last "
        f"column have reentrant checkpointing, and the last has LoRA too.{earlier}"
    )


def _shared(entries: list[dict[str, Any]]) -> str:
    """On the newest stack where it ran."""
    runs = [run for entry in entries if (run := entry.get("speed-ups", {})).get("verdict") == RIGHT]
    return (", ".join(name.removeprefix("shared-") for name in runs[0]["shared"]) or "none") if runs else ""


def _row(family: str, entries: list[dict[str, Any] | None]) -> list[str]:
    return [family, *map(_cell, entries), _shared([entry for entry in entries if entry])]


def stops() -> str:
    """How many runs `verify` stopped, of those that it should have and those that it should not."""
    rows, missed = [], []
    for stack in STACKS:
        runs = [
            (family, name, case)
            for family, entry in load(stack).items()
            for name, case in entry.get("cases", {}).items()
        ]
        groups = [
            [bool(case["verify"][side]) for *_, case in runs if case[side] == wanted]
            for side, wanted in (("stock", WRONG), ("stock", RIGHT), ("patched", RIGHT))
        ]
        rows.append((str(stack), groups))
        missed += [
            f"{family} ({name}) on {stack}"
            for family, name, case in runs
            if case["stock"] == WRONG and not case["verify"]["stock"]
        ]
    rows.append(("All", [[each for _, groups in rows for each in groups[place]] for place in range(3)]))
    header = ("Stack", "Silently wrong on stock", "Right on stock", "Right with vlfix")
    counts = table(header, [(stack, *(f"{sum(own)} of {len(own)}" for own in groups)) for stack, groups in rows])
    return f"{counts}\n\nMissed: {'; '.join(missed) or 'none'}."


def page() -> str:
    found = results()
    totals, remarks = [], []
    unbuilt: dict[str, tuple[str, str, str]] = {}
    for stack, entries in found.items():
        built = [entry for entry in entries.values() if "cases" in entry]
        counts = [Counter(verdict(entry, side) for entry in built) for side in ("stock", "patched")]
        totals.append(
            [
                stack,
                len(entries),
                len(built),
                *(f"{counts[0][v]} → {counts[1][v]}" for v in (RIGHT, REFUSED, CRASH, WRONG)),
            ]
        )
        for family, entry in entries.items():
            if "not built" in entry:
                unbuilt.setdefault(family, (family, stack, entry["not built"]))
            for name, case in entry.get("cases", {}).items():
                if case["patched"] != RIGHT:
                    remarks.append((family, stack, name, case["patched"], case["patched detail"]))
    families = sorted({family for entries in found.values() for family in entries})
    parts = [
        "# Models",
        NOTICE,
        "Which VLMs train correctly with GRPO? Each cell gives stock, then vlfix. The models are tiny, with random "
        "weights, and ran on a CPU. A stack is transformers+TRL.",
        *(
            part
            for stack, entries in found.items()
            for part in (f"## {stack}", _popular(entries), _counts_by_kind(entries))
        ),
        "## Families",
        "Here a family has the verdict of its worst case. On stock that is most often a crash on a row without images, "
        "which a dataset with an image in every row never meets.",
        table(("Stack", "Listed", "Built", "Right", "Refused", "Crash", "Silently wrong"), totals),
        "An empty cell means that the release lacks the family. One that is not built, or not listed, is untested. "
        "The last column is the work that the [speed-ups](speedups.md) shared, on the newest stack where it ran.",
        table(
            ("Family", *found, "Shared"), [_row(name, [own.get(name) for own in found.values()]) for name in families]
        ),
        "## Method",
        _METHOD,
        provenance.described([entry for entries in found.values() for entry in entries.values()], "entries"),
        "## Cases that are not right with vlfix",
        table(
            ("Family", "Stack", "Case", "Verdict", "Cause"), sorted(remarks, key=lambda row: (row[3] == NOT_RUN, row))
        ),
        *further.sections(found),
        "## Not built",
        "The mapping also lists encoder-decoder, robot and classifier models, which no online trainer takes. This is "
        "the first error on the newest stack where each is not built.",
        table(("Family", "Stack", "Error"), sorted(unbuilt.values())),
    ]
    return "\n\n".join(parts) + "\n"
