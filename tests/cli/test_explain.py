"""`vlfix explain`, on the crashes that the matrix has seen and on logs as people keep them."""

import gzip
import io
import json
import re
import subprocess
import sys
import textwrap
import tracemalloc

import pytest
import toy
from hypothesis import given, settings
from hypothesis import strategies as st

from matrix import crashes
from matrix.stacks import Stack
from vlfix._advice import logs, signatures
from vlfix._engine import registry
from vlfix._engine.records import ErrorPattern
from vlfix._engine.releases import matches

# On stock a probe may run into another fault before its own.
MET_ON_THE_WAY = {
    "Got unsupported ScalarType": "dropped-inputs",
    "expected m1 and m2 to have the same dtype": "dropped-inputs",
    "string indices must be integers": "text-only-rows",
    "only a single or a list of entries": "text-only-rows",
    "setting an array element with a sequence": "token-type-padding",
    "`token_type_ids` is required": "missing-token-types",
    "value tensor of shape [3, 30]": "image-positions",  # GLM-4V before 4.53.2 gives each row the first row's grids
}
FAULTS = {fault.id: fault for fault in registry.faults()}
UNEVEN = (
    "IndexError: The shape of the mask [588] at index 0 does not match the shape of the indexed tensor [587] at index 0"
)
ROLLOUT = ["trl/grpo_trainer.py:compute_loss", "generation/utils.py:_sample", "modeling_qwen2_vl.py:get_rope_index"]
LOSS = ["trl/grpo_trainer.py:_get_per_token_logps", "modeling_qwen2_vl.py:get_rope_index"]
OWN_CODE = ["train.py:<module>", "rewards.py:score"]


def traceback(error, frames):
    places = [frame.split(":") for frame in frames]
    lines = [f'  File "/env/site-packages/{file}", line 12, in {name}\n    x = f(y)\n' for file, name in places]
    return "Traceback (most recent call last):\n" * bool(lines) + "".join(lines) + error + "\n"


def named(text, installed=()):
    return [match.fault.id for match in signatures.faults_in(io.StringIO(text, newline=None), installed)]


def explain(*arguments, stdin=b""):
    return subprocess.run([sys.executable, "-m", "vlfix", "explain", *arguments], input=stdin, capture_output=True)


@pytest.mark.parametrize("crash", crashes.load(), ids=lambda crash: f"{crash['fault']} {crash['error'][:50]}")
def test_it_knows_each_crash_that_the_matrix_has_seen(crash):
    versions = Stack.parse(crash["stack"]).versions
    installed = [fault.id for fault in registry.faults() if matches(fault.affects, versions)]
    causes = {crash["fault"], *FAULTS[crash["fault"]].requires}
    causes |= {cause for text, cause in MET_ON_THE_WAY.items() if text in crash["error"]}
    found = named(traceback(crash["error"], crash["frames"]), installed)
    assert causes & set(found)


def test_the_best_match_is_the_probed_fault_unless_two_print_the_same_traceback():
    twins = {("mask-length", "rollout-uneven-ranks"), ("pixel-routing", "text-only-rows")}
    twins |= {("vllm-markers", "sampled-markers"), ("vllm-markers", "pixel-routing")}
    twins |= {("vllm-imageless-rank", "imageless-rank"), ("stored-rows", "prompt-truncation")}
    twins |= {("zero-experts", "imageless-rank"), ("masked-images", "token-type-padding")}
    twins |= {("several-returns", "image-token-count")}
    # These probes meet another fault before their own.
    twins |= {("misread-weights", "missing-pad-id"), ("double-bos", "text-alone")}
    twins |= {("model-loss", "legacy-merging"), ("model-loss", "packed-samples")}
    aborted = ("imageless-rank", "offline-imageless-rank", "vllm-imageless-rank", "uneven-tool-calls")
    twins |= {(one, other) for one in aborted for other in aborted}  # a rank that is aborted prints no frames
    firsts = set()
    for crash in crashes.load():
        if not any(text in crash["error"] for text in MET_ON_THE_WAY):
            versions = Stack.parse(crash["stack"]).versions
            installed = [fault.id for fault in registry.faults() if matches(fault.affects, versions)]
            firsts.add((crash["fault"], *named(traceback(crash["error"], crash["frames"]), installed)[:1]))
    twins |= {(fault.id, cause) for fault in registry.faults() for cause in fault.requires}  # it meets those first
    assert {pair for pair in firsts if pair != (pair[0], pair[0])} <= twins


@pytest.mark.parametrize("fault", [fault for fault in registry.faults() if fault.errors], ids=lambda fault: fault.id)
def test_each_signature_finds_its_own_text(fault):
    for error in fault.errors:
        inside = error.inside[0].split() if isinstance(error, ErrorPattern) and error.inside else ()
        frames = [place if ":" in place else f"{place}:f" if ".py" in place else f"{place}.py:f" for place in inside]
        assert fault.id in named(traceback(f"RuntimeError: {error}", frames)), error


@pytest.mark.parametrize(
    ("error", "frames", "fault"),
    [
        (UNEVEN.replace("588", "613").replace("587", "1"), ROLLOUT, "rollout-checkpointing"),
        (
            "RuntimeError: shape mismatch: value tensor of shape [9600, 4096] cannot be broadcast to indexing result "
            "of shape [0, 4096]",
            ["modeling_idefics2.py:inputs_merger"],
            "rollout-checkpointing",
        ),
        (UNEVEN, ROLLOUT[-1:], "rollout-uneven-ranks"),
        ("IndexError: index 590 is out of bounds for dimension 0 with size 590", LOSS, "sampled-markers"),
        (
            "AssertionError: Input and cos/sin must have the same dtype, got torch.float32 and torch.float16",
            ["flash_attn/ops/triton/rotary.py:apply_rotary"],
            "rotary-precision",
        ),
    ],
)
def test_the_founding_reports_with_and_without_their_frames(error, frames, fault):
    assert named(traceback(error, frames))[0] == named(error)[0] == fault


@pytest.mark.parametrize("installed", [["offline-media", "sampled-markers"], list(FAULTS)])
def test_sfts_max_length_is_blamed_neither_on_max_prompt_length_nor_on_a_sampled_token(installed):
    frames = ["trl/trainer/sft_trainer.py:torch_call", "transformers/processing_utils.py:_check_special_mm_tokens"]
    cut = "ValueError: Mismatch in `image` token count between text and `input_ids`. Got ids=[50] and text=[64]."
    counts = "ValueError: Image features and image tokens do not match, tokens: 255, features: 256"
    for error in (cut, counts):
        found = named(traceback(error, frames), installed)
        assert found[0] == "offline-media" and "prompt-truncation" not in found
    assert {"sampled-markers", "vllm-markers"}.isdisjoint(named(counts, installed))
    assert "sampled-markers" in named(counts.replace("255", "257"), installed)


def test_the_frames_tell_two_causes_of_one_text_apart():
    assert named(traceback(UNEVEN, ROLLOUT))[0] == "rollout-uneven-ranks"
    assert named(traceback(UNEVEN, ["trl/sft_trainer.py:compute_loss", ROLLOUT[-1]]))[0] == "mask-length"


@pytest.mark.parametrize(
    "text",
    [
        "",
        traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", ROLLOUT),
        traceback(UNEVEN, OWN_CODE),
        traceback("TypeError: object of type 'NoneType' has no len()", OWN_CODE),
        traceback("TypeError: object of type 'NoneType' has no len()", ["trl/grpo_trainer.py:_rewards", OWN_CODE[1]]),
        traceback("RuntimeError: mat1 and mat2 shapes cannot be multiplied (7x3 and 48x48)", ROLLOUT),
        "AttributeError: 'NoneType' object has no attribute 'shape'",
        "RuntimeError: The size of tensor a (3) must match the size of tensor b (4) at non-singleton dimension 0",
        "There were missing keys in the checkpoint model loaded: ['lm_head.weight'].",
        traceback("KeyError: 'answer'", ROLLOUT) + traceback(UNEVEN, OWN_CODE),
    ],
)
def test_an_error_that_is_not_ours_names_nothing(text):
    assert named(text) == []


def test_the_first_error_comes_before_later_ones_and_before_warnings():
    warning = "UserWarning: None of the inputs have requires_grad=True. Gradients will be None\n"
    late = traceback("RuntimeError: Timed out waiting 1800000ms for recv operation to complete", LOSS[:1])
    found = named(warning + traceback(UNEVEN, ROLLOUT) + late)
    assert found[0] == "rollout-uneven-ranks" and "imageless-rank" in found and found[-1] == "reentrant-gradients"


def test_another_ranks_frames_do_not_count():
    ours, theirs = (traceback(UNEVEN, OWN_CODE).splitlines(), traceback("KeyError: 1", ROLLOUT[1:]).splitlines())
    assert named("".join(f"[rank0]: {a}\n[rank1]: {b}\n" for a, b in zip(ours, theirs, strict=True))) == []


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    crash=st.sampled_from(crashes.load()),
    prefix=st.sampled_from(["", "[rank3]: ", "[default0]:[rank0]: ", "2: ", "(Worker pid=71) ", "2026-01-02 03:04 | "]),
    ending=st.sampled_from(["\n", "\r\n"]),
    is_coloured=st.booleans(),
    bar=st.sampled_from(["", "\r 12%|█▏  | 3/25 [00:09<01:10,  3.2s/it]\r 16%|█▌  | 4/25 [00:12<01:07,  3.2s/it]"]),
    block=st.sampled_from([7, 300, 1 << 20]),
)
def test_how_a_log_was_kept_changes_nothing(crash, prefix, ending, is_coloured, bar, block):
    clean = traceback(crash["error"], crash["frames"])
    text = re.sub(r"\d+|\w+Error", "\x1b[1;36m\\g<0>\x1b[0m", clean) if is_coloured else clean
    expected = named(clean)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "_BLOCK", block)
        assert named("".join(bar + prefix + line + ending for line in text.splitlines())) == expected


@pytest.mark.parametrize(
    "frame", ["│ /env/{}:1456 in {}   │", ".venv/{}:1456: in {}", "File /env/{}:1456, in Model.{}(self, ids)"]
)
def test_rich_pytest_and_notebook_tracebacks(frame):
    def shown(frames):
        wrapped = UNEVEN.replace("the indexed", "the \nindexed")
        return "".join(frame.format(*each.split(":")) + "\n" for each in frames) + wrapped

    assert named(shown(ROLLOUT))[0] == "rollout-uneven-ranks" and named(shown(OWN_CODE[1:])) == []


LONG_ROOT = "/opt/miniconda3/envs/grpo_training/lib/python3.11/site-packages"


def by_rich(crash, width):
    frames = [f"{LONG_ROOT}/{frame.replace(':', ':1234 in ')}" for frame in crash["frames"]]
    lines = [
        line for frame in frames for line in (*textwrap.wrap(frame, width - 4), "", "❱ 1234 │   x = self.f(y)", "")
    ]
    box = ["╭" + "─" * (width - 2) + "╮", *(f"│ {line:{width - 4}} │" for line in lines), "╰" + "─" * (width - 2) + "╯"]
    return "\n".join([*box, *textwrap.wrap(crash["error"], width)])


def by_a_terminal(crash, width):
    lines = traceback(crash["error"], crash["frames"]).replace("/env/site-packages", LONG_ROOT).splitlines()
    return "\n".join(line[start : start + width] for line in lines for start in range(0, len(line), width))


def in_a_notebook(crash, _):
    places = [frame.split(":") for frame in crash["frames"]]
    frames = [
        f"File \x1b[0;32m/env/{file}:12\x1b[0m, in \x1b[0;36mModel.{name}\x1b[0;34m(self)\x1b[0m\n"
        for file, name in places
    ]
    error = "\x1b[0;31m" + crash["error"].replace(":", "\x1b[0m:", 1)
    return json.dumps({"cells": [{"outputs": [{"output_type": "error", "traceback": [*frames, error]}]}]}, indent=1)


def in_a_json_log(crash, _):
    return json.dumps({"level": "ERROR", "exc_info": traceback(crash["error"], crash["frames"])})


FORMS = [(form, width) for form in (by_rich, by_a_terminal) for width in (60, 80, 100)] + [
    (in_a_notebook, 0),
    (in_a_json_log, 0),
]


@pytest.mark.parametrize(("form", "width"), FORMS)
def test_it_names_the_same_fault_however_a_crash_was_saved(form, width):
    clean = [named(traceback(crash["error"], crash["frames"]))[:1] for crash in crashes.load()]
    assert [named(form(crash, width))[:1] for crash in crashes.load()] == clean and all(clean)


def test_it_prefers_a_fault_of_the_installed_releases():
    text = traceback(UNEVEN, ROLLOUT)
    assert named(text)[0] != "mask-length" == named(text, ["mask-length"])[0]


def test_it_takes_an_id_as_people_type_it():
    assert json.loads(explain("--json", "Rotary_Precision").stdout)["faults"][0]["id"] == "rotary-precision"
    done = explain("rotary-precison")
    assert done.returncode == 2 and "Did you mean rotary-precision?" in done.stderr.decode()


def test_it_says_when_a_file_is_not_text():
    done = explain(stdin=gzip.compress(traceback(UNEVEN, ROLLOUT).encode(), mtime=0))
    assert done.returncode == 2 and "is not text" in done.stderr.decode()


@pytest.mark.parametrize("filler", ["{'loss': 0.1, 'reward': 0.5, 'epoch': 0.25}\n", "no line ever ends "])
def test_memory_does_not_grow_with_the_log(tmp_path, filler):
    def peak(megabytes):
        path = tmp_path / "run.log"
        path.write_text(filler * (megabytes * 2**20 // len(filler)) + traceback(UNEVEN, ROLLOUT))
        tracemalloc.start()
        with path.open() as log:
            assert signatures.faults_in(log)[0].fault.id == "rollout-uneven-ranks"
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(32) < 1.2 * peak(4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_command_reads_a_file_or_standard_input(tmp_path, encoding):
    data = ("café\n" + traceback(UNEVEN, ROLLOUT)).replace("\n", "\r\n").encode(encoding)
    (tmp_path / "run.log").write_bytes(data)
    piped, read = explain("--json", stdin=data), explain("--json", tmp_path / "run.log")
    assert piped.returncode == 0 and piped.stdout == read.stdout
    assert json.loads(piped.stdout)["faults"][0]["id"] == "rollout-uneven-ranks"


def test_the_command_gives_the_cause_and_the_remedy_and_says_when_it_is_unsure():
    whole, bare = (explain(stdin=text.encode()).stdout.decode() for text in (traceback(UNEVEN, ROLLOUT), UNEVEN))
    assert "a rank whose rollout ends first" in whole and "vlfix.apply()" in whole
    assert "whole traceback" in bare and "whole traceback" not in whole
    assert json.loads(explain("--json", stdin=b"KeyError: 1").stdout) == {"faults": []}


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    for path in (tmp_path, tmp_path / "absent.log"):
        done = explain(path)
        assert done.returncode == 2 and f"cannot read {path}" in done.stderr.decode()


def test_it_imports_no_torch(tmp_path):
    for name, version in (("transformers", "4.53.2"), ("trl", "0.20.0"), ("torch", "2.6.0")):
        toy.write_package(tmp_path, name, version)
    (tmp_path / "run.log").write_text(UNEVEN)
    script = "import sys, vlfix._cli as c; c.main(['explain', 'run.log']); print({'torch', 'trl'} & set(sys.modules))"
    text = toy.run("-c", script, path=tmp_path, cwd=tmp_path).stdout
    assert "as installed here" in text and text.endswith("set()\n")
