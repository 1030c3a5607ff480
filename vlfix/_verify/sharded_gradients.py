"""The gradient check under DeepSpeed and FSDP, where an extra backward pass would leak into the step's gradients.

It watches the real pass instead. Checkpointing changes no gradient if every replay gives what the forward gave, and
every weight that the log-probs depend on is in the graph of the model's output.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from vlfix._lab.case import as_distance
from vlfix._seams.checkpointing import layers_behind
from vlfix._seams.models import submodules
from vlfix._seams.upstream import Module, Tensor
from vlfix._verify.gradients import affecting_the_logps, by_owner, is_checkpointed, named
from vlfix._verify.policy import Policy
from vlfix._verify.verdicts import FAILED, NOT_CHECKED, Check, at_most

_SAMPLED_VALUES = 256


def _graph_of(output: object) -> set[Any]:
    nodes, frontier = set(), [leaf.grad_fn for leaf in tree_leaves(output) if torch.is_tensor(leaf)]
    while frontier:
        if (node := frontier.pop()) is not None and node not in nodes:
            nodes.add(node)
            frontier += [parent for parent, _ in node.next_functions]
    return nodes


def _gap(replay: Tensor, originals: list[Tensor]) -> float:
    """Returns a replay's distance from the nearest of the module's forward calls, since it may have had several."""
    alike = [values for values in originals if values.shape == replay.shape]
    return min(
        (as_distance((replay - values).norm() / values.norm().clamp(min=1e-30)) for values in alike), default=1.0
    )


class RecordedPass:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._model = policy, policy.model
        self._owners = by_owner(policy.model, without=set())
        self._is_in_the_first_call = True
        self._nodes: dict[Module, list[Any]] = defaultdict(list)
        self._forwards: dict[Module, list[Tensor]] = defaultdict(list)
        self._replays: dict[Module, list[Tensor]] = defaultdict(list)
        self._cut_off: dict[Module, list[str]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def note(module: Module, _: object, output: object) -> None:
            tensors = [value for value in tree_leaves(output) if torch.is_tensor(value) and value.is_floating_point()]
            if not tensors:
                return
            values = tensors[0].detach().flatten()[:: tensors[0].numel() // _SAMPLED_VALUES | 1]
            samples = self._replays if torch._C._current_graph_task_id() >= 0 else self._forwards
            samples[module].append(values.to(torch.float32, copy=True).nan_to_num_(0, 0, 0))
            if self._is_in_the_first_call:  # an in-place step on a view takes the view's own node out of the graph
                self._nodes[module] += [
                    each.grad_fn for value in tensors for each in (value, value._base) if each is not None
                ]

        with contextlib.ExitStack() as stack:
            for module in dict.fromkeys(submodules(self._model)):
                if module in self._owners or not module._modules:
                    stack.enter_context(module.register_forward_hook(note))
            yield

    def find_cut_off(self, output: object, score: Callable[[], Tensor]) -> None:
        """Finds the weights that the graph of the first call's output does not reach."""
        # Call this before the backward pass. After it, a forward would leave FSDP2's root weights gathered.
        graph, self._is_in_the_first_call = _graph_of(output), False
        reached = {module for module, nodes in self._nodes.items() if not graph.isdisjoint(nodes)}
        for node in graph:  # a reentrant checkpoint is one node, whatever it holds
            for layer in layers_behind(getattr(node, "run_function", None)):
                reached.update(submodules(layer))
        outside = {each: self._owners[each] for each in self._nodes if each in self._owners and each not in reached}
        self._nodes.clear()
        if any(self._policy.of_each_rank(bool(outside))):
            self._cut_off = affecting_the_logps(self._model, outside, score)

    def verdict(self, tolerance: float) -> Check:
        gaps = [_gap(replay, self._forwards[module]) for module, replays in self._replays.items() for replay in replays]
        figure = max(gaps, default=0.0)
        if figure > tolerance:
            return Check("gradients", FAILED, figure, tolerance, "A layer's replay differs from its forward.")
        if self._cut_off.keys() & self._replays.keys():
            return Check("gradients", NOT_CHECKED, detail="this kind of checkpointing hides which weights it reaches")
        if missing := [name for names in self._cut_off.values() for name in names]:
            return Check("gradients", FAILED, figure, tolerance, named(missing))
        if not gaps and is_checkpointed(self._model):
            return Check("gradients", NOT_CHECKED, detail="the step replayed no layer")
        return at_most("gradients", figure, tolerance, "by its replays" if gaps else "checkpointing is off")
