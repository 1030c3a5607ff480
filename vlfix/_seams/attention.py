"""Flash attention in transformers."""

import sys

from vlfix._seams.upstream import Config, Tensor

FLASH_FORWARD = "transformers.modeling_flash_attention_utils:_flash_attention_forward"


def uses_flash(config: Config) -> bool:
    """Says whether it is transformers' flash dispatch, which serves flash-attn 2 to 4 and each kernel from the Hub."""
    name = getattr(config, "_attn_implementation", None)
    function = getattr(sys.modules["transformers.modeling_utils"], "ALL_ATTENTION_FUNCTIONS", {}).get(name)
    function = getattr(function, "func", function)  # 4.54 binds a Hub kernel with `partial`
    return name == "flash_attention_2" or getattr(function, "__name__", "") == "flash_attention_forward"


def as_a_pack(edges: Tensor) -> dict[str, object]:
    """Returns the keywords that tell flash attention where the samples of one long row begin and end."""
    edges, longest = edges.int(), int(edges.diff().max())
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}
