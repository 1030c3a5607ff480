"""The stand-in for the kernels, against the reference that flash-attn tests its own kernels with."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vlfix._lab.case import gap
from vlfix._lab.models import noise
from vlfix._lab.stand_ins.flash import Kernels

attention_ref = pytest.importorskip("flash_attn.utils.testing").attention_ref

_lengths, _reach = st.integers(1, 7), st.integers(0, 5)
_options = st.fixed_dictionaries(
    {"causal": st.booleans(), "window_size": st.tuples(_reach, _reach) | st.just((-1, -1))}
    | {"softcap": st.sampled_from([0.0, 1.5])}
)


@settings(max_examples=80)
@given(st.lists(st.tuples(_lengths, _lengths), min_size=1, max_size=3), _options, st.booleans())
def test_both_kernels_equal_flash_attns_reference(lengths, options, uses_torchs_kernel):
    kernels = Kernels(takes_fp32=True, uses_torchs_kernel=uses_torchs_kernel)
    samples = [
        [3 * noise(1, n, heads, 8, seed=f"{i}{name}") for name, n, heads in (("q", q, 4), ("k", k, 2), ("v", k, 2))]
        for i, (q, k) in enumerate(lengths)
    ]
    window = tuple(None if size < 0 else size for size in options["window_size"])
    right = [attention_ref(*sample, **options | {"window_size": window})[0] for sample in samples]
    assert gap(kernels.dense(*samples[0], **options), right[0]) < 1e-5
    packs = [torch.cat(parts, 1)[0] for parts in zip(*samples, strict=True)]
    edges = [torch.tensor([0, *itertools.accumulate(side)]).int() for side in zip(*lengths, strict=True)]
    assert gap(kernels.varlen(*packs, *edges, 7, 7, **options), torch.cat(right, 1)[0]) < 1e-5


def test_it_refuses_fp32():
    with pytest.raises(RuntimeError, match="only support fp16 and bf16"):
        Kernels().dense(*[torch.ones(1, 2, 1, 8)] * 3)
