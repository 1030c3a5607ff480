"""A stack is one transformers release, perhaps a TRL release, and the packages of their time."""

from dataclasses import dataclass

OLD_TORCH = ("torch==2.6.0", "torchvision==0.21.0")
NEW_TORCH = ("torch==2.9.1", "torchvision==0.24.1")
_WITH_VLLM = {
    "0.26.0": ("torch==2.11.0", "torchvision==0.26.0", "vllm==0.26.0"),
    "0.35.0": ("vllm==0.35.0", "numpy==2.3.5"),  # Triton's interpreter, in which its kernels run, needs this numpy
}
LATEST_TORCH = ("torch", "torchvision")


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

    @classmethod
    def parse(cls, text: str) -> "Stack":
        """`4.53.2`, `4.53.2+0.20.0`, or either followed by `@py3.10`, `@peft0.19.1`, `@latest-torch` or `@vllm`."""
        versions, *options = text.split("@")
        transformers, _, trl = versions.partition("+")
        python = next((option[2:] for option in options if option.startswith("py")), None)
        peft = next((option[4:] for option in options if option.startswith("peft")), None)
        try:
            for version in filter(None, (transformers or "?", trl, python, peft)):
                release(version)
            if any(
                option not in ("latest-torch", "vllm") and not option.startswith(("py", "peft")) for option in options
            ):
                raise ValueError
        except ValueError:
            raise SystemExit(f"{text!r} is not a stack; write 4.53.2 or 4.53.2+0.20.0") from None
        return cls(transformers, trl or None, python, "latest-torch" in options, "vllm" in options, peft)

    def __str__(self) -> str:
        options = [f"@py{self.python}"] * bool(self.python) + ["@latest-torch"] * self.latest_torch
        options += ["@vllm"] * self.has_vllm + [f"@peft{self.peft}"] * bool(self.peft)
        return "+".join(filter(None, (self.transformers, self.trl))) + "".join(options)

    @property
    def vllm(self) -> str | None:
        """The newest vLLM needs transformers below 5.26."""
        return ("0.35.0" if self.transformers == "5.25.1" else "0.26.0") if self.has_vllm else None

    @property
    def versions(self) -> dict[str, str | None]:
        return {"transformers": self.transformers, "trl": self.trl, "vllm": self.vllm}

    @property
    def name(self) -> str:
        parts = [
            f"transformers-{self.transformers}",
            self.trl and f"trl-{self.trl}",
            self.python and f"python-{self.python}",
            self.latest_torch and "latest-torch",
            self.has_vllm and "vllm",
            self.peft and f"peft-{self.peft}",
        ]
        return "_".join(part for part in parts if part)

    @property
    def torch(self) -> tuple[str, ...]:
        """What its base environment holds, beside the shared packages."""
        if self.vllm:
            return _WITH_VLLM[self.vllm]
        if self.latest_torch:
            return LATEST_TORCH
        return NEW_TORCH if release(self.transformers) >= (4, 57) else OLD_TORCH

    @property
    def requirements(self) -> list[str]:
        version = release(self.transformers)
        if version >= (5,):
            accelerate, peft = "1.16.0", "0.22.0"
        elif version >= (4, 57) or release(self.trl or "0") >= (1,):
            accelerate, peft = "1.12.0", "0.18.0"
        else:
            accelerate, peft = "1.9.0", "0.16.0" if version >= (4, 52) else "0.14.0"
        companions = [f"accelerate=={accelerate}", f"peft=={self.peft or peft}"]
        trl = [f"trl=={self.trl}"] if self.trl else []
        if (1, 15) <= release(self.trl or "0") < (1, 18):
            companions.append("numpy<2.4")  # their scoring kernel runs in Triton's interpreter, which needs it
        companions += ["bitsandbytes"] * (version >= (5, 27) and bool(self.trl) and not self.has_vllm)
        companions += ["jmespath"] * ((1, 1) <= release(self.trl or "0") < (1, 10))  # for their tools
        companions += ["pip"] * self.has_vllm  # its server asks pip what is installed
        return [f"transformers=={self.transformers}", *trl, *companions, *self.torch]


MAIN = tuple(map(Stack.parse, ("5.27.1+1.20.0", "4.57.6+0.24.0", "4.53.2+0.20.0", "4.48.2")))
"""Where the test suites run."""
