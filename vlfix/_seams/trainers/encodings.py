"""Takes a processor's output apart by row, and puts it together again. It may hold tensors, arrays or lists."""

from collections.abc import Mapping, Sequence
from typing import Any

PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def token_rows(output: Mapping[str, Any]) -> list[dict[str, list[int]]]:
    """Returns each row's per-token fields, without padding."""
    fields = {name: output[name] for name in PER_TOKEN if name in output}
    fields = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in fields.items()}
    return [
        {
            name: [int(v) for v, is_real in zip(value[row], mask, strict=True) if is_real]
            for name, value in fields.items()
        }
        for row, mask in enumerate(fields["attention_mask"])
    ]


def token_fields(rows: Sequence[Mapping[str, list[int]]], pad_id: int | None, as_tensors: bool) -> dict[str, Any]:
    """Joins rows, padded on the left unless `pad_id` is None. A field that a row lacks is all zeros there."""
    import torch

    width = 0 if pad_id is None else max(len(row["input_ids"]) for row in rows)
    fields = {}
    for name in [name for name in PER_TOKEN if any(name in row for row in rows)]:
        values = [row.get(name, [0] * len(row["input_ids"])) for row in rows]
        values = [[(pad_id or 0) if name == "input_ids" else 0] * (width - len(value)) + value for value in values]
        fields[name] = torch.tensor(values) if as_tensors else values
    return fields


def is_rectangular(output: Mapping[str, Any]) -> bool:
    """Says whether each input that is not per token is an array, or a list of arrays of one shape.

    TRL turns only those into the tensors that the processor itself would have made.
    """

    def is_one_block(value: object) -> bool:
        shapes = {getattr(part, "shape", None) for part in value} if isinstance(value, list) else {None}
        return hasattr(value, "shape") or (len(shapes) == 1 and None not in shapes)

    return all(is_one_block(value) for name, value in output.items() if name not in PER_TOKEN)


def _blank(value: Any) -> Any:
    return [_blank(part) for part in value] if isinstance(value, list) else value * 0


def _depth(value: object) -> int:
    return 1 + _depth(value[0]) if isinstance(value, list) else getattr(value, "ndim", 0)


def with_blank_rows(output: Mapping[str, Any], has_image: Sequence[bool]) -> dict[str, Any]:
    """Returns the image fields with a blank entry for each text-only row, where pixels are laid out by row."""
    import torch

    if _depth(output.get("pixel_values")) < 5 or "image_sizes" in output:
        return {}
    fields = {}
    for name in {"pixel_values", "pixel_attention_mask"} & output.keys():
        entries = iter(output[name])
        values = [next(entries) if flag else _blank(output[name][0]) for flag in has_image]
        fields[name] = torch.stack(values).to(output[name].dtype) if torch.is_tensor(output[name]) else values
    return fields
