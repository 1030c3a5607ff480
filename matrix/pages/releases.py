"""docs/releases.md, from the cells of the same weights on each minor release."""

import itertools
from collections import defaultdict

from vlfix._lab.verdicts import NOT_RUN, RIGHT, WRONG

from .. import store
from ..cells import PATCHED, STOCK, Key
from ..kinds import ON_EVERY_MINOR_RELEASE, WEIGHTS
from ..plan import found_by_setup
from ..stacks import Stack, one_for_each_minor_release
from ..store import Evidence
from .markdown import NOTICE, table

_METHOD = """\
A release's rollout and loss may share a fault, and then agree with each other. So ten popular families
get the same weights on every minor release of transformers from 4.49, each with a TRL and a PEFT of its time.

The first release that has a family saves a tiny checkpoint with random weights, a LoRA adapter and a padded batch of
two images. `matrix/kinds/checkpoints.py` turns on options that released configs have. Each release computes these
figures on a CPU, stock and patched. One differs if it is 0.001 or more from that of the first release with vlfix.

| Figure | Is |
| --- | --- |
| pixels | What the image processor makes of the images, by its cosine with the first release's |
| log probs | Those of the batch's last tokens |
| gradient | The loss, with the experts' balancing loss, and its gradient under reentrant checkpointing |
| saved weights | The log-probs after loading what this release saves, and each set of names that an earlier one saved |
| saved adapters | The same for the adapter, through `PeftModel.from_pretrained` |
| load adapter | The same, through transformers' `load_adapter` |
| a GRPO step | From TRL 0.20, the [census's](models.md#method) step with unequal images |
| advantages | Those of that step |

The step has each release's own tiny model, and is judged against one sample at a time. The Qwen3-VL-MoE here
has square experts, which [stock loads transposed](faults.md#expert-layout). The released ones do not."""


def _spans(chosen: set[Stack]) -> str:
    groups = [
        list(each) for is_in, each in itertools.groupby(one_for_each_minor_release(), chosen.__contains__) if is_in
    ]
    return ", ".join(" to ".join(dict.fromkeys(s.transformers for s in (group[0], group[-1]))) for group in groups)


def _differences(evidence: Evidence, side: str) -> str:
    stacks = defaultdict[tuple[str, str, str], set[Stack]](set)
    for stack in one_for_each_minor_release():
        for cell in store.of_kind(evidence[stack], WEIGHTS, side):
            if cell.verdict != RIGHT:
                words = {WRONG: "is wrong", NOT_RUN: "cannot run"}.get(cell.verdict, "stops")
                stacks[cell.subject, cell.case, words].add(stack)
    rows = [(*key, _spans(chosen)) for key, chosen in sorted(stacks.items())]
    return table(("Family", "Figure", "It", "On transformers"), rows) if rows else "No release differs."


def _renamings(evidence: Evidence, family: str, kind: str) -> str:
    key = Key(WEIGHTS, family, "saved names", PATCHED)
    names = [(s, evidence[s][key].facts.get(kind)) for s in one_for_each_minor_release() if key in evidence[s]]
    return ", ".join(stack.transformers for (_, before), (stack, after) in itertools.pairwise(names) if before != after)


def page(evidence: Evidence) -> str:
    families = sorted(ON_EVERY_MINOR_RELEASE)
    renamings = [(name, *(_renamings(evidence, name, kind) for kind in ("weights", "adapter"))) for name in families]
    versions = [found_by_setup(evidence[stack]).get("versions", {}) for stack in one_for_each_minor_release()]
    parts = [
        "# The same weights on every release",
        NOTICE,
        _METHOD,
        "## With vlfix",
        _differences(evidence, PATCHED),
        "## On stock",
        _differences(evidence, STOCK),
        "## Saved names",
        "These releases save other names or shapes than the one before. That is with vlfix.",
        table(("Family", "Weights", "Adapter"), renamings),
        "## Stacks",
        table(
            ("transformers", "TRL", "PEFT"),
            [[each.get(name, "") for name in ("transformers", "trl", "peft")] for each in versions],
        ),
    ]
    return "\n\n".join(parts) + "\n"
