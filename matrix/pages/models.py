"""docs/models.md, from the census's results."""

from collections import Counter

from vlfix._lab.verdicts import CRASH, NOT_RUN, REFUSED, RIGHT, WRONG

from ..cells import PATCHED, SIDES, STOCK
from ..kinds import POPULAR
from ..stacks import NEWEST, Stack
from ..store import Evidence
from . import census, further_steps
from .census import Cases, Sides
from .markdown import NOTICE, table

_VERDICTS = (RIGHT, REFUSED, CRASH, WRONG)
_METHOD = """\
The census builds each architecture in transformers' image-text-to-text mapping tiny, with its real processor class.
It takes a step of a stock `GRPOTrainer` with checkpointing on, in fp32 on a CPU, and compares the log-probs of the
rollout and of the loss, and each weight's gradient, with one sample at a time and checkpointing off. A gap of 0.001 is
wrong, and so is a NaN. Where stock is right, the patched step must have its bits, and TRL's own pixels in its batch.

Both steps are judged against the stock model. Only where stock is wrong even on one sample does the reference get a
fix, and `vlfix/_lab/steps/cases.py` names each such family and fault. A step may stop with vlfix
only [where stock fails too](matrix.md#what-fails). A family's verdict is that of its worst case:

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


def _of_a_case(sides: Sides | None) -> str:
    if sides is None:
        return ""
    stock, patched = (sides[side].verdict for side in SIDES)
    if stock != patched:
        return f"**{stock}** → {patched}"
    return {RIGHT: "right on stock", NOT_RUN: NOT_RUN}.get(stock, f"**still a {stock}**")


def _popular(stack: Stack, families: dict[str, Cases]) -> str:
    cases = {name: census.possible(stack, families[key]) for key, name in POPULAR.items() if key in families}
    rows = [(name, *(_of_a_case(found.get(kind)) for kind in _KINDS_OF_DATA)) for name, found in cases.items()]
    return table(("Family", *_KINDS_OF_DATA.values()), rows)


def _before_and_after(stock: Counter[str], patched: Counter[str]) -> list[str]:
    return [f"{stock[verdict]} → {patched[verdict]}" for verdict in _VERDICTS]


def _counts_by_kind(stack: Stack, families: dict[str, Cases]) -> str:
    rows = []
    for name, kind in _KINDS_OF_DATA.items():
        if found := [cases[name] for cases in families.values() if name in census.possible(stack, cases)]:
            rows.append((kind, *_before_and_after(*(Counter(each[side].verdict for each in found) for side in SIDES))))
    return table(("All families, by data", "Right", "Refused", "Crash", "Silently wrong"), rows)


def front_table(evidence: Evidence) -> str:
    """Returns the README's table: the popular families on the newest stack."""
    return (
        f"{_popular(NEWEST, census.of_part(evidence, census.PLAIN)[NEWEST])}\n\nEach cell is one GRPO step of a tiny "
        f"model of that architecture, on transformers {NEWEST.transformers} with TRL {NEWEST.trl}: stock, then with "
        "vlfix. The second and the last column have reentrant checkpointing, and the last has LoRA too."
    )


def stops(evidence: Evidence) -> str:
    """Returns how many steps `verify` stopped, of those that it should have and those that it should not."""
    rows, missed = [], []
    for stack, families in census.of_part(evidence, census.PLAIN).items():
        cells = [cell for cases in families.values() for sides in cases.values() for cell in sides.values()]
        kinds = ((STOCK, WRONG), (STOCK, RIGHT), (PATCHED, RIGHT))
        groups = [[cell for cell in cells if (cell.side, cell.verdict) == kind] for kind in kinds]
        rows.append((str(stack), groups))
        unstopped = [cell for cell in groups[0] if "verify" not in cell.facts]
        missed += [f"{cell.subject} ({cell.case.partition(': ')[2]}) on {stack}" for cell in unstopped]
    rows.append(("All", [[each for _, groups in rows for each in groups[place]] for place in range(3)]))
    counts = [(s, *(f"{sum('verify' in c.facts for c in group)} of {len(group)}" for group in gs)) for s, gs in rows]
    header = ("Stack", "Silently wrong on stock", "Right on stock", "Right with vlfix")
    return f"{table(header, counts)}\n\nMissed: {'; '.join(missed) or 'none'}."


def _shared(family: str, with_speedups: census.Part) -> str:
    """Returns what the speed-ups shared, on the newest stack where they ran."""
    cells = [sides[PATCHED] for families in with_speedups.values() for sides in families.get(family, {}).values()]
    return (", ".join(name.removeprefix("shared-") for name in cells[0].facts["shared"]) or "none") if cells else ""


def _families(evidence: Evidence, plain: census.Part, unbuilt: census.Part) -> list[str]:
    def of_a_family(stack: Stack, family: str) -> str:
        if family not in plain[stack]:
            return "not built" if family in unbuilt[stack] else ""
        stock, patched = (census.worst(stack, plain[stack][family], side) for side in SIDES)
        return f"{stock} → {patched if patched == RIGHT else f'**{patched}**'}"

    totals = []
    for stack, families in plain.items():
        counts = [Counter(census.worst(stack, cases, side) for cases in families.values()) for side in SIDES]
        totals.append((stack, len(families) + len(unbuilt[stack]), len(families), *_before_and_after(*counts)))
    names = sorted({name for part in (plain, unbuilt) for families in part.values() for name in families})
    with_speedups = census.of_part(evidence, "speed-ups")
    rows = [(name, *(of_a_family(stack, name) for stack in plain), _shared(name, with_speedups)) for name in names]
    return [
        "Here a family has the verdict of its worst case. On stock that is most often a crash on a row without images, "
        "which a dataset with an image in every row never meets.",
        table(("Stack", "Listed", "Built", "Right", "Refused", "Crash", "Silently wrong"), totals),
        "An empty cell means that the release lacks the family. One that is not built, or not listed, is untested. "
        "The last column is the work that the [speed-ups](speedups.md) shared, on the newest stack where it ran.",
        table(("Family", *map(str, plain), "Shared"), rows),
    ]


def page(evidence: Evidence) -> str:
    plain, unbuilt = census.of_part(evidence, census.PLAIN), census.of_part(evidence, "building")
    errors = {
        family: (family, str(stack), cases[""][PATCHED].detail)
        for stack, families in reversed(unbuilt.items())
        for family, cases in families.items()
    }
    parts = [
        "# Models",
        NOTICE,
        "Which VLMs train correctly with GRPO? Each cell gives stock, then vlfix. The models are tiny, with random "
        "weights, and ran on a CPU. A stack is transformers+TRL.",
        *(text for pair in plain.items() for text in (f"## {pair[0]}", _popular(*pair), _counts_by_kind(*pair))),
        "## Families",
        *_families(evidence, plain, unbuilt),
        "## Method",
        _METHOD,
        "## Cases that are not right with vlfix",
        further_steps.remarks(plain, (RIGHT,)),
        *further_steps.sections(evidence),
        "## Not built",
        "The mapping also lists encoder-decoder, robot and classifier models, which no online trainer takes. This is "
        "the first error on the newest stack where each is not built.",
        table(("Family", "Stack", "Error"), sorted(errors.values())),
    ]
    return "\n\n".join(parts) + "\n"
