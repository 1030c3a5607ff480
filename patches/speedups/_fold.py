"""A batch whose rows share prompts, laid out as one row: the distinct prompts, and then every completion."""

from collections.abc import Callable

from vlfix._seams.upstream import Device, Tensor
from vlfix.patches.speedups._repeats import Repeats

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values, [rows, heads, length, width], and a mask, to [rows, length, heads, width]."""


class Fold:
    was_attended = False

    def __init__(self, repeats: Repeats, prompt_length: int, length: int, device: Device) -> None:
        import torch

        self.prompt_length, self.length, self.rows = prompt_length, length, len(repeats.source)
        self.distinct, self.source = (
            torch.tensor(indexes, device=device) for indexes in (repeats.distinct, repeats.source)
        )
        places = torch.arange(self.rows * length, device=device).view(self.rows, length)
        self._kept = torch.cat([places[self.distinct, :prompt_length].flatten(), places[:, prompt_length:].flatten()])

    def fold(self, values: Tensor) -> Tensor:
        """Turns [..., rows, length, width] to [..., 1, tokens, width]."""
        return values.flatten(-3, -2).index_select(-2, self._kept.to(values.device)).unsqueeze(-3)

    def _parts(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Splits [1, tokens, ...] into prompts, [distinct, length, ...], and completions, [rows, rest, ...]."""
        edge = len(self.distinct) * self.prompt_length
        prompts, completions = values[0].split([edge, values.shape[1] - edge])
        return prompts.unflatten(0, (len(self.distinct), -1)), completions.unflatten(0, (self.rows, -1))

    def unfold(self, values: Tensor) -> Tensor:
        """Turns [1, tokens, ...] to [rows, length, ...]."""
        import torch

        prompts, completions = self._parts(values)
        return torch.cat([prompts[self.source.to(values.device)], completions], 1)

    def _unfold_heads(self, values: Tensor) -> Tensor:
        return self.unfold(values.transpose(1, 2)).transpose(1, 2)

    def attend_whole(self, attend: Attend, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Attends over the plain rows, so the kernel gets just what it would have got."""
        # Only the work round it is shared.
        output = attend(*map(self._unfold_heads, (queries, keys, values)), mask)  # type: ignore[call-arg]
        return self.fold(output.flatten(2)).unflatten(2, output.shape[2:])

    def attend_in_parts(self, attend: Attend, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Attends from each prompt over itself, and from each completion over its prompt and itself."""
        import torch

        edge, device = self.prompt_length, queries.device
        parts = [
            [part.transpose(1, 2) for part in self._parts(each.transpose(1, 2))] for each in (queries, keys, values)
        ]
        if mask is None:
            causal = torch.ones(self.length - edge, self.length, dtype=torch.bool, device=device).tril(edge)
            of_prompts, of_completions = None, causal.expand(self.rows, 1, -1, -1)
        else:
            mask = mask.expand(self.rows, -1, -1, -1)
            of_prompts = mask[:, :, :edge, :edge][self.distinct.to(mask.device)]
            of_completions = mask[:, :, edge:, : self.length].contiguous()
        prompts = attend(parts[0][0], parts[1][0], parts[2][0], of_prompts)
        completions = attend(parts[0][1], self._unfold_heads(keys), self._unfold_heads(values), of_completions)
        return torch.cat([prompts.flatten(0, 1), completions.flatten(0, 1)])[None]
