"""The part of docs/models.md on the steps under a GPU's rules, with tools, on stored rows, and of SFT, DPO and KTO."""

from collections import Counter

from vlfix._lab.verdicts import CRASH, NOT_RUN, REFUSED, RIGHT, WRONG

from ..cells import PATCHED, STOCK
from ..store import Evidence
from . import census
from .markdown import table

_VERDICTS = (RIGHT, REFUSED, CRASH, WRONG, NOT_RUN)
_RULES = """\
These steps run on a CPU, with `verify` on, under [stand-ins](matrix.md#stand-ins) that keep a GPU's rules. The stack
with TRL 1.20 takes them with every family, and the one with 1.21 with the popular ones. The older ones take flash
attention with all, and the rest with the popular ones.

| Rule | The step |
| --- | --- |
| one GPU | Mixing the host's tensors with the device's raises, and the backward pass runs on another thread |
| 2 or 4 GPUs | The same, with the layers on two GPUs, as `device_map="auto"` cuts a 3B or a 7B model |
| 3B on 8 GPUs | The tower is cut too |
| 7B on 8 GPUs | The tower, the embeddings, the later layers and the head each have a GPU. The speed-ups are on |
| flash | transformers' flash dispatch under a Hub kernel's name, in fp32, with the speed-ups |
| flash, autocast | TRL's default precision and LoRA, with a kernel that refuses fp32 |
| autocast, bf16 weights | `bf16=True`, with fp32 and with bf16 weights |
| QLoRA | Real bitsandbytes, in NF4. The reference has plain layers with the same values |
| padded to 128 | `pad_to_multiple_of=128`, which TRL 1.20 chooses on an H100 |

In half precision, the error of the loss, of the rollout and of the gradient must each be less than twice that of
one sample at a time in the same precision. Rounding can decide between two experts that nearly tie, so a step above
that is judged again with every expert chosen. Flash attention is not run where a family does not support it."""
_TOOLS = """\
The four completions of a step call a tool no, one, two and no times. The rollout and the loss of each turn are
compared with that sample alone, given only what came before the turn. From TRL 1.20 a stack takes every family,
and before that the popular ones."""

_STORED = """\
The popular families take a GRPO step on each form of a row, with a chat template that chooses a part by its keys. It
must give the numbers of the clean rows. `make test-all` takes every form through every store, with Qwen2.5-VL."""

_OFFLINE = """\
Each family takes a step of TRL's own trainers, with `verify` on, from the first release in which each takes images.
The gradient is compared with that of the documented loss, one sample at a time. The reference model differs from the
policy. The steps with images inside messages use LoRA and reentrant checkpointing, and their micro-batches are
unequal. A step that is right on stock must keep its bits. TRL 1.21 takes only the popular families."""


def _counts(part: census.Part) -> str:
    rows = []
    for stack, families in part.items():
        cases = [pair for cases in families.values() for pair in cases.items()]
        for name in dict.fromkeys(name for name, _ in cases):
            counts = Counter(sides[PATCHED].verdict for case, sides in cases if case == name)
            rows.append((stack, name, *(counts[verdict] for verdict in _VERDICTS)))
    return table(("Stack", "With vlfix", *map(str.capitalize, _VERDICTS)), rows)


def remarks(part: census.Part, verdicts: tuple[str, ...] = (RIGHT, NOT_RUN)) -> str:
    """Returns a table of the steps that have none of these verdicts with vlfix."""
    rows = []
    for stack, families in part.items():
        for family, cases in families.items():
            for name, sides in census.possible(stack, cases).items():
                patched, stock = sides[PATCHED], sides[STOCK].verdict if STOCK in sides else NOT_RUN
                if patched.verdict not in verdicts:
                    rows.append((family, str(stack), name, f"{stock} → {patched.verdict}", patched.detail))
                elif stops := patched.facts.get("verify"):
                    rows.append((family, str(stack), name, "right, but `verify` stops it", ", ".join(stops)))
    return table(("Family", "Stack", "Step", "Stock → vlfix", "Cause"), sorted(rows)) if rows else ""


def sections(evidence: Evidence) -> list[str]:
    parts = (
        ("## Under a GPU's rules", _RULES, "rules"),
        ("## With tools", _TOOLS, "tools"),
        ("## Stored rows", _STORED, "stored"),
        ("## SFT, DPO and KTO", _OFFLINE, "offline"),
    )
    found = [(title, method, census.of_part(evidence, part)) for title, method, part in parts]
    texts = [(title, method, _counts(part), remarks(part)) for title, method, part in found]
    return [text for section in texts for text in section if text]
