"""Liger replaces forwards and classes for good, so each order gets a process. Its kernels need a GPU and stay off."""

import subprocess
import sys

import pytest
from stacks import has

SCRIPT = """
import sys, vlfix, liger_kernel
from liger_kernel.transformers import apply_liger_kernel_to_qwen2_5_vl

def liger():
    apply_liger_kernel_to_qwen2_5_vl(rope=False, rms_norm=False, swiglu=False, fused_linear_cross_entropy=True)

for step in sys.argv[1:]:
    {"liger": liger, "vlfix": vlfix.apply}[step]()

from vlfix.patches.positions import packed_samples_probe as packing
from vlfix.patches.rollouts import rollout_checkpointing_probe as rollouts
from vlfix._lab.models import build

print(packing._pack("qwen2_5_vl", "sdpa", 3) < 1e-3, rollouts._checkpointed("qwen2_5_vl") < 1e-3)
print(sorted(fault.id for fault in vlfix.status() if fault.state in ("displaced", "failed")))
vlfix.undo()
print(type(build("qwen2_5_vl")).forward is liger_kernel.transformers.model.qwen2_5_vl.lce_forward)
"""
ON_ITS_FORWARD = ["checkpoint-replay", "dropped-inputs", "dropped-video", "imageless-rank", "inline-pictures"]
ON_ITS_FORWARD += ["checkpointing-mode", "offline-media", "packed-cache", "prefix-attention", "text-only-rows"]
ON_ITS_FORWARD = sorted(ON_ITS_FORWARD + ["image-options", "missing-token-types"] * has(transformers=">=5"))


@pytest.mark.parametrize(
    ("order", "displaced"),
    [("liger vlfix", []), ("vlfix liger", ON_ITS_FORWARD), ("vlfix liger vlfix", [])],
)
def test_beside_liger(order, displaced):
    done = subprocess.run([sys.executable, "-c", SCRIPT, *order.split()], capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines()[-3:] == ["True True", str(displaced), "True"], done.stderr
