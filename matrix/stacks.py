"""A stack is one transformers release, perhaps a TRL release, and the packages of their time."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

LIST = Path(__file__).with_name("stacks.txt")
OLD_TORCH = ("torch==2.6.0", "torchvision==0.21.0")
NEW_TORCH = ("torch==2.9.1", "torchvision==0.24.1")
_WITH_VLLM = {
    "0.26.0": ("torch==2.11.0", "torchvision==0.26.0", "vllm==0.26.0"),
    "0.35.0": ("vllm==0.35.0", "numpy==2.3.5"),  # Triton's interpreter, in which its kernels run, needs this numpy
}
LATEST_TORCH = ("torch", "torchvision")
_PINS = ("py", "peft", "deepspeed")


def release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split("."))


@dataclass(frozen=True)
class Stack:
    transformers: str
    trl: str | None = None
    python: str | None = None
    """A minor version such as `3.10`; by default the Python that runs this."""
    latest_torch: bool = False
    has_vllm: bool = False
    peft: str | None = None
    """By default one that suits the transformers release."""
    deepspeed: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Stack":
        """`4.53.2`, `4.53.2+0.20.0`, or either followed by an option. `today` is the main stack.

        The options are `@py3.10`, `@peft0.19.1`, `@deepspeed0.18.2`, `@latest-torch` and `@vllm`.
        """
        if text == "today":
            return TODAY
        versions, *options = text.split("@")
        transformers, _, trl = versions.partition("+")
        python, peft, deepspeed = (
            next((option.removeprefix(name) for option in options if option.startswith(name)), None) for name in _PINS
        )
        try:
            for version in filter(None, (transformers or "?", trl, python, peft, deepspeed)):
                release(version)
            if any(option not in ("latest-torch", "vllm") and not option.startswith(_PINS) for option in options):
                raise ValueError
        except ValueError:
            raise SystemExit(f"{text!r} is not a stack; write 4.53.2 or 4.53.2+0.20.0") from None
        return cls(transformers, trl or None, python, "latest-torch" in options, "vllm" in options, peft, deepspeed)

    def __str__(self) -> str:
        options = [f"@py{self.python}"] * bool(self.python) + ["@latest-torch"] * self.latest_torch
        options += ["@vllm"] * self.has_vllm + [f"@peft{self.peft}"] * bool(self.peft)
        options += [f"@deepspeed{self.deepspeed}"] * bool(self.deepspeed)
        return "+".join(filter(None, (self.transformers, self.trl))) + "".join(options)

    @property
    def order(self) -> tuple[tuple[int, ...], ...]:
        return release(self.transformers), release(self.trl or "0")

    @property
    def is_plain(self) -> bool:
        return not (self.has_vllm or self.deepspeed or self.latest_torch)

    @property
    def vllm(self) -> str | None:
        """The newest vLLM needs transformers below 5.26."""
        return ("0.35.0" if self.transformers == "5.25.1" else "0.26.0") if self.has_vllm else None

    @property
    def versions(self) -> dict[str, str | None]:
        return {"transformers": self.transformers, "trl": self.trl, "vllm": self.vllm, "deepspeed": self.deepspeed}

    @property
    def pins(self) -> dict[str, str | None]:
        """The versions that its environment is known to get. A torch that is not pinned counts as newer than all."""
        pinned = dict(text.split("==") for text in self.requirements if "==" in text)
        return {"torch": "999", **pinned, **self.versions}

    @property
    def name(self) -> str:
        parts = [
            f"transformers-{self.transformers}",
            self.trl and f"trl-{self.trl}",
            self.python and f"python-{self.python}",
            self.latest_torch and "latest-torch",
            self.has_vllm and "vllm",
            self.peft and f"peft-{self.peft}",
            self.deepspeed and f"deepspeed-{self.deepspeed}",
        ]
        return "_".join(part for part in parts if part)

    @property
    def torch(self) -> tuple[str, ...]:
        """What its base environment holds, beside the shared packages."""
        if self.vllm:
            return _WITH_VLLM[self.vllm]
        if self.latest_torch:
            return LATEST_TORCH
        return NEW_TORCH if release(self.transformers) >= (4, 57) or release(self.trl or "0") >= (1,) else OLD_TORCH

    @property
    def requirements(self) -> list[str]:
        version = release(self.transformers)
        if version >= (5,):
            accelerate, peft = "1.16.0", "0.22.0"
        elif version >= (4, 57) or release(self.trl or "0") >= (1,):
            accelerate, peft = "1.12.0", "0.18.0"
        elif version == (4, 56, 0):  # its Trainer reads an attribute that older accelerates lack
            accelerate, peft = "1.10.1", "0.16.0"
        else:
            accelerate, peft = "1.9.0", "0.16.0" if version >= (4, 52) else "0.14.0"
        companions = [f"accelerate=={accelerate}", f"peft=={self.peft or peft}"]
        trl = [f"trl=={self.trl}"] if self.trl else []
        if (1, 15) <= release(self.trl or "0") < (1, 18):
            companions.append("numpy<2.4")  # their scoring kernel runs in Triton's interpreter, which needs it
        companions += ["bitsandbytes"] * (version >= (5, 27) and bool(self.trl) and not self.has_vllm)
        companions += ["jmespath"] * ((1, 1) <= release(self.trl or "0") < (1, 10))  # for their tools
        companions += ["pip"] * self.has_vllm  # its server asks pip what is installed
        companions += [f"deepspeed=={self.deepspeed}"] * bool(self.deepspeed)
        return [f"transformers=={self.transformers}", *trl, *companions, *self.torch]


def listed(mark: str | None = None) -> list[Stack]:
    """Returns the list's stacks, or those that have this word after them."""
    lines = [line.split() for line in LIST.read_text().splitlines() if line and not line.startswith("#")]
    return [Stack.parse(text) for text, *marks in lines if mark in (None, *marks)]


NEWEST = max(
    (stack for stack in listed() if stack.trl and stack.is_plain),
    key=lambda stack: (release(stack.trl or "0"), release(stack.transformers)),
)
"""The line of `stacks.txt` that has the newest TRL, beside the newest transformers."""
TODAY = replace(NEWEST, latest_torch=True)
"""What `pip install trl` gives. It is the main stack of the suites and the benchmarks."""
WITH_TENSORS = Stack("5.27.1", "1.20.0")
"""The last whose batches carry the processor's tensors."""
MAIN = (NEWEST, *map(Stack.parse, ("4.57.6+0.24.0", "4.53.2+0.20.0", "4.48.2")))
"""Where the test suites run."""


@functools.cache
def of_the_census() -> list[Stack]:
    """The newest comes first."""
    return sorted({NEWEST, *listed("steps")}, key=lambda stack: stack.order, reverse=True)


@functools.cache
def with_generated_runs() -> list[Stack]:
    return [TODAY, *listed("runs")]


@functools.cache
def one_for_each_minor_release() -> list[Stack]:
    """Returns the last stack of each, oldest first. The tiny processors cannot be built before 4.49."""
    stacks = sorted((stack for stack in listed() if stack.is_plain), key=lambda stack: stack.order)
    return list({stack.order[0][:2]: stack for stack in stacks if stack.order[0] >= (4, 49)}.values())
