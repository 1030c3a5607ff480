"""What a fix on a `forward` may read while that is traced."""

from vlfix._seams.upstream import Tensor


def is_compiling() -> bool:
    import torch

    return bool(torch.compiler.is_compiling())


def _forbids_graph_breaks() -> bool:
    """Says whether the trace may not break. torch.compile runs this while it traces, and keeps the answer."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(getattr(tracer, "one_graph", False) or getattr(tracer, "error_on_graph_break", False))


vars(_forbids_graph_breaks)["_dynamo_marked_constant"] = True  # `assume_constant_result`, without importing torch


def is_one_graph() -> bool:
    """Says whether this is under `fullgraph=True` or `torch.export`, where nothing may branch on a tensor's values."""
    import torch

    return _forbids_graph_breaks() if torch.compiler.is_dynamo_compiling() else is_compiling()


def holds_no_values(tensor: Tensor) -> bool:
    """Says whether this is a meta or fake tensor, or one that fx or jit is tracing."""
    import torch

    if is_compiling():
        return False
    return not torch.is_tensor(tensor) or tensor.is_meta or hasattr(tensor, "fake_mode") or torch.jit.is_tracing()


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Asserts on the device, since reading the value on the host would break the graph."""
    import torch

    torch._assert_async(condition, message)
