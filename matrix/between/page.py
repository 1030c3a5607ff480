"""docs/releases.md, from the results of `make between`."""

import itertools
from collections import defaultdict

from .. import provenance
from ..markdown import NOTICE, table
from ..stacks import Stack
from . import Entries, audit, load

_METHOD = """\
A release's rollout and loss may share a fault, and then agree with each other. So `make between` gives ten popular
families the same weights on every minor release of transformers from 4.49, each with a TRL and a PEFT of its time.

The first release that has a family saves a tiny checkpoint with random weights, a LoRA adapter and a padded batch of
two images. `matrix/between/checkpoints.py` turns on options that released configs have. Each release computes these
figures on a CPU, stock and patched. One differs if it is 0.001 or more from the median of all patched releases.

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


def _spans(chosen: set[str], stacks: list[str]) -> str:
    groups = [list(group) for is_in, group in itertools.groupby(stacks, chosen.__contains__) if is_in]
    ends = [dict.fromkeys(Stack.parse(stack).transformers for stack in (group[0], group[-1])) for group in groups]
    return ", ".join(map(" to ".join, ends))


def _differences(results: dict[str, Entries], side: str) -> str:
    stacks = defaultdict[tuple[str, str, str], set[str]](set)
    for each in audit.differences(results, side):
        stacks[each.family, each.figure, "is wrong" if each.is_silent else "stops"].add(each.stack)
    rows = [(*key, _spans(chosen, list(results))) for key, chosen in sorted(stacks.items())]
    return table(("Family", "Figure", "It", "On transformers"), rows) if rows else "No release differs."


def _renamings(results: dict[str, Entries], family: str, kind: str) -> str:
    names = [
        (stack, entries[family]["patched"]["names"][kind]) for stack, entries in results.items() if family in entries
    ]
    changes = [stack for (_, before), (stack, after) in itertools.pairwise(names) if before != after]
    return ", ".join(Stack.parse(stack).transformers for stack in changes)


def page() -> str:
    results = load()
    families = sorted({family for entries in results.values() for family in entries})
    renamings = [(name, *(_renamings(results, name, kind) for kind in ("weights", "adapter"))) for name in families]
    stacks = [(stack.transformers, stack.trl or "", stack.peft) for stack in map(Stack.parse, results)]
    parts = [
        "# The same weights on every release",
        NOTICE,
        _METHOD,
        "## With vlfix",
        _differences(results, "patched"),
        "## On stock",
        _differences(results, "stock"),
        "## Saved names",
        "These releases save other names or shapes than the one before. That is with vlfix.",
        table(("Family", "Weights", "Adapter"), renamings),
        "## Stacks",
        provenance.described([entry for entries in results.values() for entry in entries.values()], "entries"),
        table(("transformers", "TRL", "PEFT"), stacks),
    ]
    return "\n\n".join(parts) + "\n"
