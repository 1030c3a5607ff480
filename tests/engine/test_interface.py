"""What a program written against 0.1.0 may rely on. Entries are added here, and never changed or removed."""

import dataclasses
import inspect
import json

import pytest
import toy

import vlfix
from vlfix._lab.doctor import Finding, Outcome
from vlfix._verify.verdicts import CHECKS, Check, Verification

FAULT_IDS = """
absent-layers accumulation-scale accumulation-weights adapter-conversion assistant-mask assistant-only
attention-outputs bad-rows balancing-loss batch-statistics checkpoint-replay checkpointing-mode
checkpointing-settings decode-positions deepstack-device detached-casts double-bos dropped-inputs
dropped-video edited-images expert-layout finished-rows first-evaluation flash-masks flash-padding
flash-precision flash-sinks flash-window flattened-samples
frozen-tower fused-head grouped-rows head-device head-scale hook-leak
ignored-images image-attention image-layers image-loading image-numbering image-options image-positions
image-token-count imageless-rank inline-pictures left-padding legacy-merging loss-denominator mask-length
masked-images merger-blocks merger-dtype merger-mismatch misread-weights missing-aux-loss missing-pad-id
missing-token-types mixed-tiles model-loss model-path offline-imageless-rank offline-media older-adapters
packed-cache packed-overlays packed-samples padded-images padding-side patch-positions pixel-budget
pixel-routing placeholder-labels prefix-attention prompt-padding prompt-truncation quantised-inputs
reentrant-gradients repeated-text resume-optimizer resume-order resume-weights reward-scaling
rollout-checkpointing rollout-uneven-ranks rotary-precision router-precision sampled-markers sampling-defaults
saved-names several-returns sharded-adapters sharded-head sharded-reference shared-keys shared-prefill
shared-preprocessing shared-prompt shared-tower skipped-balancing skipped-batches sliding-cache sound-mask
stale-positions stop-tokens stored-rows streamed-media text-alone text-only-rows tied-head tied-merge
token-type-padding token-type-shift tool-suffix tower-attention tower-features tower-precision
training-positions turn-images uncached-rollout uneven-tool-calls unscored-rewards unseen-columns unused-tower
video-files video-positions video-token-count vllm-imageless-rank vllm-markers vllm-prompts vllm-settings
vllm-stale-features vllm-tower-adapter vllm-weight-names wrapped-linears zero-accumulation zero-advantages
zero-direct-reads zero-embeddings zero-experts zero-recorded-states zero-stale-trace"""
DEFAULTS = {
    "apply": {"only": None, "skip": None, "strict": False, "verify": False},
    "status": {},
    "undo": {},
    "verify": {"trainer": inspect.Parameter.empty, "on_failure": "raise"},
}


@pytest.fixture
def stack(tmp_path):
    for name, version in (("transformers", "4.53.2"), ("trl", "0.20.0")):
        toy.write_package(tmp_path, name, version)
    return tmp_path


@pytest.mark.parametrize("name", DEFAULTS)
def test_functions(name):
    found = {key: each.default for key, each in inspect.signature(getattr(vlfix, name)).parameters.items()}
    assert name in vlfix.__all__ and found.items() >= DEFAULTS[name].items()
    assert all(found[added] is not inspect.Parameter.empty for added in found.keys() - DEFAULTS[name].keys())


def test_classes():
    assert issubclass(vlfix.VlfixWarning, UserWarning) and not issubclass(vlfix.PatchError, RuntimeError)
    check = Check("image", "passed")
    assert vlfix.VerificationError("text", [check]).checks == [Verification([check])["image"]]
    assert dataclasses.asdict(check).keys() >= {"name", "verdict", "figure", "tolerance", "detail"}
    assert CHECKS.keys() >= {"rollout", "alone", "image", "gradients", "reference", "rotary"}


def test_every_fault_id_is_frozen():
    assert sorted(fault.id for fault in vlfix.status()) == FAULT_IDS.split()


def test_fault_ids_and_the_report(monkeypatch):
    monkeypatch.setenv("VLFIX", "0")
    report = vlfix.apply(only=FAULT_IDS.split(), skip=FAULT_IDS.split())
    assert [(report[name].id, report[name].state) for name in FAULT_IDS.split()] == [
        (name, "skipped") for name in FAULT_IDS.split()
    ]
    assert report.versions.keys() >= {"transformers", "trl", "torch", "accelerate", "peft", "deepspeed", "flash_attn"}
    assert report.as_dict().keys() >= {"versions", "untested", "faults"} and report.untested == ()
    assert all(fault.reason and fault.id in str(report) for fault in report) and list(report) == list(report.faults)


def test_commands(stack):
    assert toy.run("-m", "vlfix", "--version").stdout == f"vlfix {vlfix.__version__}\n"
    record = json.loads(toy.run("-m", "vlfix", "status", "--json", path=stack).stdout)
    assert record.keys() >= {"versions", "untested", "faults"}
    assert all(fault.keys() >= {"id", "state", "reason", "present", "effect", "remedy"} for fault in record["faults"])
    assert json.loads(toy.run("-m", "vlfix", "doctor", "hook-leak", "--json").stdout).keys() >= {"ok", "error"}


def test_the_json_of_a_doctors_finding():
    finding = Finding("a", "applied", {"case": Outcome("crash")}, {"case": Outcome("ok", 0.0)}, []).as_dict()
    assert finding.keys() >= {"id", "state", "stock", "patched", "cases"}
    assert finding["cases"][0].keys() >= {"name", "stock", "patched"}
    assert finding["stock"].keys() >= {"verdict", "distance", "detail"}


@pytest.mark.parametrize(
    ("variables", "shown"),
    [
        ({"VLFIX": "0"}, "VLFIX=0 is set"),
        ({"VLFIX_SKIP": "mask-length"}, "named in VLFIX_SKIP"),
        ({"VLFIX_STRICT": "1"}, "PatchError"),  # the toy packages have none of the targets
        ({"VLFIX_VERIFY": "maybe"}, "Use 1, 0 or warn"),
    ],
)
def test_variables(stack, variables, shown):
    done = toy.run("-c", "import vlfix.auto, transformers; print(vlfix.apply())", path=stack, **variables)
    assert shown in done.stdout + done.stderr


@pytest.mark.parametrize(("command", "banners"), [("trl", 0), ("sft.py", 1)])
def test_a_launcher_leaves_the_banner_to_the_processes_that_it_starts(stack, command, banners):
    script = f"import sys; sys.argv = ['/bin/{command}', 'sft']; import vlfix.auto, transformers"
    assert toy.run("-c", script, path=stack).stderr.count(": patching") == banners
