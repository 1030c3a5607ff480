"""Prompts that have been run by themselves, for the completions of one or more micro-batches to read.

A micro-batch that is not the last to read them gets copies that are cut from the graph, and those gather its gradient.
The last one reads the prompts themselves, and hands that gradient back in its own backward pass. So each prompt has
one forward and one backward pass, and each micro-batch still has one call of `backward`.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from vlfix._seams.models import uses_fsdp
from vlfix._seams.upstream import Tensor, Trainer

States = dict[Hashable, Tensor]
"""What each layer leaves of the prompts, such as its keys. Each has an entry for each token, or for each prompt."""


@dataclass
class Prompts:
    lengths: dict[Hashable, int]
    """By each prompt's key, in the order of their tokens."""
    states: States
    copies: States = field(default_factory=dict)

    def cut_from_the_graph(self) -> "Prompts":
        if not self.copies:
            self.copies = {name: each.detach().requires_grad_(each.requires_grad) for name, each in self.states.items()}
        return Prompts(self.lengths, self.copies)

    def gathered(self) -> list[tuple[Tensor, Tensor]]:
        """Returns each state that earlier micro-batches have a gradient for, with that gradient."""
        return [(self.states[name], copy.grad) for name, copy in self.copies.items() if copy.grad is not None]


def has_whole_weights(trainer: Trainer) -> bool:
    """Says whether this rank may call its modules when it likes. With shards, each call is a collective."""
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or uses_fsdp(trainer.model_wrapped):
        return False
    reduces_each_time = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
    return not (reduces_each_time or getattr(trainer.model_wrapped, "static_graph", False))
