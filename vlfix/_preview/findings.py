"""What is found in one row. It goes from a worker to the user, so it holds only plain values."""

from dataclasses import dataclass, field

Size = tuple[int, int]
"""Width and height, in pixels."""


@dataclass
class Medium:
    kind: str
    """`image` or `video`."""
    size: Size
    """As the processor was given it."""
    frames: int = 1
    processed_size: Size | None = None
    """Of each tile or frame that the processor makes. It is None where its output does not say."""
    tiles: int = 1
    tokens: int | None = None
    thumbnails: list[bytes] = field(default_factory=list, repr=False)
    """JPEG files."""

    def __str__(self) -> str:
        text = f"video, {self.frames} frames of" if self.kind == "video" else "image"
        text += " {}×{}".format(*self.size)
        if self.processed_size:
            text += f" → {f'{self.tiles} tiles of ' if self.tiles > 1 else ''}" + "{}×{}".format(*self.processed_size)
        return text if self.tokens is None else f"{text}, {self.tokens} tokens"


@dataclass(frozen=True)
class Piece:
    """Neighbouring tokens that are alike."""

    text: str
    is_trained: bool
    is_folded: bool = False
    """It stands for a run of placeholders."""


@dataclass
class ShownRow:
    number: int
    """Its place in `trainer.train_dataset`."""
    tokens: int = 0
    """Those of its longest sequence."""
    trained_tokens: int = 0
    media: list[Medium] = field(default_factory=list)
    sequences: list[list[Piece]] = field(default_factory=list)
    """A row of preferences has two."""
    problem: str | None = None
    unseen: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "\n\n".join("".join(piece.text for piece in pieces) for pieces in self.sequences)

    @property
    def trained_text(self) -> str:
        texts = ["".join(piece.text for piece in pieces if piece.is_trained) for pieces in self.sequences]
        return "\n\n".join(filter(None, texts))
