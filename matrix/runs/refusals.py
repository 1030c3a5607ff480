"""The runs that vlfix may refuse, each with the words that name its cause. Any other stop is a failure."""

from .settings import Run

_CAUSES: list[tuple[dict[str, tuple[str, ...]], str]] = [
    ({"data": ("video", "files"), "tools": ("image",)}, "forgets a prompt's video once a tool returns an image"),
    ({"family": ("llava_onevision",), "tools": ("image",)}, "encodes an image in another way when the row has more"),
    (
        {
            "trainer": ("DPO",),
            "data": ("text_row", "text_rank", "video", "files"),
            "ranks": ("zero2", "zero3", "fsdp1", "fsdp2"),
        },
        "one rank's micro-batch lacks the media that another's has",  # before TRL 0.29
    ),
    ({"subclass": ("blind",)}, "gives the model no"),
    ({"subclass": ("blind",)}, "never shows to the model"),
    ({"subclass": ("blind",), "verify": ("yes",)}, "The image does not reach"),
    ({"release": ("renamed", "hidden")}, "so vlfix lacks fixes that this run may need"),
]


def is_the_true_cause(run: Run, message: str) -> bool:
    return any(
        words in message and all(getattr(run, name) in values for name, values in settings.items())
        for settings, words in _CAUSES
    )
