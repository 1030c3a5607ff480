"""The probe of bad-rows."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import datasets

from vlfix._lab.case import Case, case
from vlfix._lab.steps.plan import Plan, noise_image
from vlfix._lab.steps.recorded import take_step


def _step_with_a_bad_file(family: str, kind: str) -> None:
    """The second row's file is `thin` or `truncated`."""
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/scan_{row}.png" for row in (0, 1)]
        for file, size in zip(files, [(64, 64), (900, 4) if kind == "thin" else (64, 64)], strict=True):
            noise_image(0, size).save(file)  # type: ignore[attr-defined]
        if kind == "truncated":
            Path(files[1]).write_bytes(Path(files[1]).read_bytes()[:1000])
        columns = {"prompt": [[{"role": "user", "content": "Hi"}]] * 2, "row": [0, 1], "image": files}
        stored = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
        take_step(Plan(family, ["s", "s"], dataset=stored))


def _is_named(family: str, kind: str) -> float:
    try:
        _step_with_a_bad_file(family, kind)
    except (ValueError, OSError) as error:
        if "row 1" in str(error) and "scan_1.png" in str(error):
            return 0
        raise
    return 1


def cases() -> Iterator[Case]:
    for kind in ("thin", "truncated"):
        yield case(_is_named, "qwen2_5_vl", kind)
