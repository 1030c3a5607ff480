"""The settings of a run, their values, and which of those can meet."""

import dataclasses
import functools
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vlfix._engine.releases import matches
from vlfix._engine.stack import detect


def _one_of(values: str) -> Any:
    """The first value is the plainest. One that is written twice is drawn twice as often."""
    return dataclasses.field(default=values.split()[0], metadata={"values": tuple(values.split())})


@dataclass(frozen=True)
class Run:
    """docs/runs.md says what each value means."""

    family: str = _one_of(
        "qwen2_5_vl qwen3_vl qwen3_5 qwen3_vl_moe gemma3 gemma4 smolvlm internvl llava mistral3 llava_onevision"
    )
    trainer: str = _one_of("GRPO GRPO GRPO RLOO Distillation SFT DPO KTO")
    ranks: str = _one_of("one one ddp zero2 zero3 fsdp1 fsdp2 device_map")
    adapter: str = _one_of("no text all")
    data: str = _one_of("mixed several text_row text_rank text video files")
    source: str = _one_of("column column column inline inline path openai indexed both")
    record: str = _one_of("no no no names")
    loading: str = _one_of("object name")
    head: str = _one_of("untied tied")
    tower: str = _one_of("trained trained frozen")
    micro: str = _one_of("2 1 all")
    checkpointing: str = _one_of("default plain reentrant off")
    precision: str = _one_of("fp32 fp32 fp32 fp32 fp32 fp32 autocast bf16")
    attention: str = _one_of("sdpa sdpa sdpa eager flash")
    steps: str = _one_of("1 1 1 2 resumed")
    saves: str = _one_of("default shards")
    evaluates: str = _one_of("no no no no yes")
    side: str = _one_of("left right")
    multiple: str = _one_of("no 16")
    balancing: str = _one_of("0 0.5")
    gathers: str = _one_of("yes no")
    beta: str = _one_of("0 0.1")
    temperature: str = _one_of("1 0.7")
    loss: str = _one_of("dapo grpo dr_grpo")
    iterations: str = _one_of("1 2")
    rewards: str = _one_of("unequal tied")
    reward_edits: str = _one_of("no no no draws shrinks asks")
    tools: str = _one_of("no no text image")
    subclass: str = _one_of(
        "no no no no no no no no passes copies_batch own_loss own_scoring own_step rebuilt holds_train blind"
        " wraps_loss second_model retries"
    )
    speedups: str = _one_of("no yes")
    verify: str = _one_of("no no yes")
    release: str = _one_of("known known known known known known renamed hidden")

    @classmethod
    def parse(cls, words: list[str]) -> "Run":
        """Takes `setting=value` for each setting that is not at its plainest."""
        chosen = {name: value for name, _, value in (word.partition("=") for word in words)}
        for name, value in chosen.items():
            if name not in VALUES:
                raise SystemExit(f"There is no setting {name!r}. They are: {', '.join(VALUES)}.")
            if value not in VALUES[name]:
                raise SystemExit(f"{name} cannot be {value!r}. It takes: {', '.join(dict.fromkeys(VALUES[name]))}.")
        if reason := obstacle(vars(run := cls(**chosen))):
            raise SystemExit(f"That run cannot be taken: {reason}.")
        return run

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in vars(self).items() if value != VALUES[name][0])

    @property
    def is_online(self) -> bool:
        return self.trainer in _ONLINE

    @property
    def rank_count(self) -> int:
        return 1 if self.ranks in _ONE_PROCESS else 2

    @property
    def step_count(self) -> int:
        return 1 if self.steps == "1" else 2

    @property
    def group(self) -> int:
        """The completions of each prompt."""
        return 2 if self.trainer in _REWARDED else 1


VALUES: dict[str, tuple[str, ...]] = {field.name: field.metadata["values"] for field in dataclasses.fields(Run)}
_REWARDED = ("GRPO", "RLOO")
_ONLINE = (*_REWARDED, "Distillation")
_ONE_PROCESS = ("one", "device_map")
_KEEPING_PROMPTS: dict[str, tuple[str, ...]] = {"trainer": ("GRPO",), "ranks": ("one",)}
_KEEPING_PROMPTS |= {"precision": ("fp32",), "balancing": ("0",)}
_WITH_VIDEO = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_vl_moe", "internvl", "llava_onevision")

# A key is one value, or a setting and so all its values but the plainest.
_NEEDS: dict[str, dict[str, tuple[str, ...]]] = {
    **{name: {"trainer": _REWARDED} for name in ("beta", "rewards", "reward_edits", "subclass=own_scoring")},
    "subclass=rebuilt": {"trainer": _REWARDED},
    # These three are for the speed-ups, which keep a prompt from one micro-batch to the next.
    **{f"subclass={name}": _KEEPING_PROMPTS for name in ("wraps_loss", "second_model", "retries")},
    "subclass=blind": {"trainer": ("SFT", "DPO", "KTO")},
    # Without their fixes, several ranks hang as on stock, and only the first step is checked.
    "release": {"ranks": ("one",), "steps": ("1",), "subclass": ("no",), "precision": ("fp32",)},
    "temperature": {"trainer": _ONLINE},
    "loss": {"trainer": ("GRPO",)},
    "iterations": {"trainer": _REWARDED},
    "speedups": {"trainer": _REWARDED},
    "tools": {"trainer": ("GRPO", "Distillation")},
    "gathers": {"ranks": ("zero3",), "trainer": _ONLINE},
    "saves": {"ranks": ("fsdp1", "fsdp2"), "steps": ("resumed",)},
    "tower": {"adapter": ("no",)},
    # The balancing loss depends on which rows share a micro-batch, and the online trainers shuffle them.
    "balancing": {"family": ("qwen3_vl_moe",), "micro": ("1", "all"), "trainer": (*_REWARDED, "SFT", "DPO", "KTO")},
    "trainer=KTO": {"micro": ("2", "all")},  # its baseline pairs each prompt with another row's answer
    **{f"data={kind}": {"family": _WITH_VIDEO, "source": ("column", "inline")} for kind in ("video", "files")},
    "family=gemma3": {"attention": ("sdpa", "eager")},  # flash attention cannot give its images their mask
    "precision=bf16": {"adapter": ("text", "all")},  # a step of SGD is lost in the rounding of a bf16 weight
    "ranks=device_map": {"loading": ("object",)},  # the stand-in lays out a model that it is given
}
if not matches({"trl": ">=1.20"}, detect()):  # its collators say that they cannot pad a batch with images so
    _NEEDS["multiple"] = {"trainer": _ONLINE}
_RELEASES = {
    "family=qwen3_5": {"transformers": ">=5.2"},
    "family=gemma4": {"transformers": ">=5.5"},
    "trainer=Distillation": {"trl": ">=1.11"},
    "trainer=KTO": {"trl": ">=1.8"},
    "tools": {"trl": ">=1.10"},
    "balancing": {"trl": ">=1.7"},
    "release=hidden": {"trl": ">=0.29"},  # 0.24 moved no target, so there vlfix would still refuse rows as 0.23 needs
}


def _entries(table: Mapping[str, Any], name: str, value: str) -> list[Any]:
    keys = [f"{name}={value}", name] if value != VALUES[name][0] else []
    return [table[key] for key in keys if key in table]


@functools.cache
def _is_installed(name: str, value: str) -> bool:
    if value.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        return False
    if value == "files" and not importlib.util.find_spec("torchcodec"):
        return False
    return all(matches(releases, detect()) for releases in _entries(_RELEASES, name, value))


@functools.cache
def _needs(name: str, value: str) -> list[tuple[str, tuple[str, ...]]]:
    return [pair for needs in _entries(_NEEDS, name, value) for pair in needs.items()]


def obstacle(chosen: Mapping[str, str]) -> str | None:
    """Returns why these values cannot meet on this stack. Settings that are yet to be chosen do not count."""
    for name, value in chosen.items():
        if not _is_installed(name, value):
            return f"this stack lacks {name}={value}"
        for other, allowed in _needs(name, value):
            if other in chosen and chosen[other] not in allowed:
                return f"{name}={value} needs {other}={' or '.join(allowed)}"
    return None


def is_possible(chosen: Mapping[str, str]) -> bool:
    """Says whether some run has these values."""
    if obstacle(chosen):
        return False
    needed = (other for name, value in chosen.items() for other, _ in _needs(name, value) if other not in chosen)
    other = next(needed, None)
    return other is None or any(is_possible({**chosen, other: value}) for value in dict.fromkeys(VALUES[other]))
