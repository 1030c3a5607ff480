"""`status --model` and `doctor --model`, on folders as users save them."""

import copy
import json
import sys

import pytest
import transformers
from stacks import VERSIONS, affected, has, needs

pytest.importorskip("trl")

from matrix import store
from matrix.cells import STOCK
from matrix.kinds import STEPS
from matrix.stacks import Stack
from vlfix._advice import own_step
from vlfix._cli import main
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import noise_image

pytestmark = needs(transformers=">=4.53", trl=">=0.20")
REMOTE_CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()


class NovelConfig(transformers.LlavaConfig):
    model_type = "novel"


class NovelModel(transformers.LlavaForConditionalGeneration):
    config_class = NovelConfig
"""


def saved(family, folder, with_processor=True, **text_sizes):
    model, processor = tiny(family)
    model.config.architectures = [type(model).__name__]
    model.config.get_text_config().update(text_sizes)
    for part in (model.config, model.generation_config, *[processor] * with_processor):
        part.save_pretrained(folder)
    (folder / "model.safetensors").write_text("whoever reads the weights fails")
    return folder


def answer(capsys, *arguments):
    code = main([*map(str, arguments), "--json"])
    return code, json.loads(capsys.readouterr().out)


def harming(capsys, folder):
    return [fault["id"] for fault in answer(capsys, "status", "--model", folder)[1]["faults"] if fault["present"]]


@pytest.mark.parametrize("with_processor", [True, False])
@pytest.mark.parametrize(
    ("family", "own", "others"),
    [
        ("llava", ["sampled-markers"], ["video-positions", "patch-positions", "token-type-shift", "dropped-inputs"]),
        ("gemma3", ["token-type-shift"], ["packed-samples", "merger-mismatch", "tower-features", "shared-keys"]),
        ("qwen2_5_vl", ["packed-samples"], ["token-type-shift", "pixel-routing", "prefix-attention", "fused-head"]),
        ("idefics3", ["patch-positions", "merger-mismatch"], ["mask-length", "padded-images", "batch-statistics"]),
    ],
)
def test_status_lists_only_what_can_harm_the_model(capsys, tmp_path, family, own, others, with_processor):
    found = harming(capsys, saved(family, tmp_path, with_processor))
    assert set(filter(affected, own)) <= set(found) and set(others).isdisjoint(found)
    assert not any(name.startswith("shared-p") for name in found)


def test_status_puts_the_silent_faults_first_and_says_where_the_family_stands(capsys, tmp_path):
    record = answer(capsys, "status", "--model", saved("llava", tmp_path))[1]
    present = [fault for fault in record["faults"] if fault["present"]]
    assert present[0]["kind"] == "wrong" and not present[0]["feature"]
    assert main(["status", "--model", str(tmp_path / "config.json")]) == 0
    verdict = capsys.readouterr().out
    assert len(verdict.splitlines()) <= 10 and "ordinary GRPO run of this llava" in verdict
    assert "casting to half precision" in " ".join(verdict.split())
    assert main(["status", "--model", str(tmp_path), "--all"]) == 0
    whole = capsys.readouterr().out
    assert whole.startswith(verdict) and all(f"  {fault['id']} " in whole for fault in present)
    assert record["model"]["standing"] == "proved right" and record["model"]["stacks"]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4", "smolvlm", "internvl", "mistral3"])
def test_the_verdict_on_an_ordinary_run_is_the_censuss(capsys, tmp_path, family):
    cells = store.of_kind(store.load(Stack(VERSIONS["transformers"], VERSIONS["trl"])), STEPS, STOCK)
    cases = {cell.case: cell.verdict for cell in cells if cell.subject == family}
    if not cases:
        pytest.skip("the census has no step of this family on this stack")
    for part in tiny(family):
        part.save_pretrained(tmp_path)
    is_right = cases["GRPO: one image"] == "right"
    if is_right and cases["GRPO: unequal images"] != "right":
        pytest.skip("that case also has reentrant checkpointing, which is no ordinary setting on every release")
    assert (answer(capsys, "status", "--model", tmp_path)[1]["model"]["ordinary_run"] == "right") is is_right


@pytest.mark.skipif(not affected("stop-tokens"), reason="this TRL knows a checkpoint's stop tokens")
def test_status_reads_the_checkpoints_own_settings(capsys, tmp_path):
    assert "stop-tokens" not in harming(capsys, saved("llava", tmp_path))
    transformers.GenerationConfig(eos_token_id=[258, 259]).save_pretrained(tmp_path)
    assert "stop-tokens" in harming(capsys, tmp_path)


@pytest.mark.parametrize("command", ["status", "doctor"])
@pytest.mark.parametrize(
    ("files", "words"),
    [
        (None, "is no folder"),
        ({}, "has no config.json"),
        ({"adapter_config.json": "{}"}, "name its base model"),
        ({"config.json": "{"}, "no model config can be read"),
        ({"config.json": "[1]"}, "no model config can be read"),
        ({"config.json": '{"model_type": ["llava"]}'}, "check the model's config.json"),
        ({"config.json": '{"model_type": "llava", "text_config": 3}'}, "cannot be"),
        ({"config.json": '{"model_type": "tomorrow"}'}, "Upgrade it"),
    ],
)
def test_what_is_no_model_gets_the_cause(capsys, tmp_path, command, files, words):
    for name, text in (files or {}).items():
        (tmp_path / name).write_text(text)
    code, record = answer(capsys, command, "--model", tmp_path if files is not None else tmp_path / "gone")
    assert code == 2 and record["ok"] is False and words in record["error"]


def test_paths_as_people_type_them(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, adapter = saved("llava", tmp_path / "base"), tmp_path / "outputs/checkpoint-50"
    adapter.mkdir(parents=True)
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    assert harming(capsys, "outputs/checkpoint-50") == harming(capsys, "base/model.safetensors") != []
    for typed in ("outputs/checkpoint-500", "outputs"):
        code, record = answer(capsys, "status", "--model", typed)
        assert code == 2 and "Did you mean outputs/checkpoint-50?" in record["error"]


@needs(trl=">=0.25")
def test_doctor_tries_a_video_and_says_what_it_has_not_tried(capsys, tmp_path):
    record = answer(capsys, "doctor", "--model", saved("qwen2_5_vl", tmp_path))[1]
    video = next(step for step in record["steps"] if step["name"] == "a video")
    assert (video["stock"] != "right", video["patched"]) == (True, "right") and "vLLM" in str(record["not_tried"])


# Stock gets the first of the steps wrong with this family.
WRONG_ON_STOCK = "gemma4" if has(trl=">=1.21") else "gemma3"


def test_doctor_shrinks_a_large_config(capsys, tmp_path):
    folder = saved(WRONG_ON_STOCK, tmp_path, hidden_size=4096, intermediate_size=16384)
    code, record = answer(capsys, "doctor", "--model", folder)
    step = record["steps"][0]
    assert code == 0 and record["ok"] and (step["stock"], step["patched"]) == ("silently wrong", "right")


def test_doctor_takes_few_tiles_and_leaves_other_processors_alone():
    tiling = copy.deepcopy(tiny("idefics3")[1].image_processor)
    others = transformers.AriaImageProcessor(), transformers.Qwen2VLImageProcessor()
    tiling.size["longest_edge"] = 4 * tiling.max_image_size["longest_edge"]

    def tiles():
        return tiling([[noise_image(0, (64, 64))]], return_tensors="pt")["pixel_values"].shape[1]

    before, settings = tiles(), [other.to_json_string() for other in others]
    for images in (tiling, *others):
        own_step._limit_tiles(images)
    assert (before, tiles()) == (17, 5) and [other.to_json_string() for other in others] == settings


def test_doctor_fails_where_the_patched_step_is_wrong(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("VLFIX", "0")
    code, record = answer(capsys, "doctor", "--model", saved(WRONG_ON_STOCK, tmp_path))
    assert code == 1 and not record["ok"] and record["steps"][0]["patched"] == "silently wrong"


def test_doctor_says_when_the_copy_takes_no_sample(capsys, tmp_path):
    config = json.loads((saved("llava", tmp_path) / "config.json").read_text())
    config["vision_config"]["image_size"] *= 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    code, record = answer(capsys, "doctor", "--model", tmp_path)
    assert code == 2 and "cannot be shrunk" in record["error"] and "vlfix.verify" in record["error"]


def test_a_new_family_whose_code_runs_only_when_trusted(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder, marker = saved("llava", tmp_path / "novel"), tmp_path / "has run"
    (folder / "novel.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "novel.NovelConfig", "AutoModelForImageTextToText": "novel.NovelModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "novel", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    code, record = answer(capsys, "status", "--model", folder)
    assert code == 2 and "--trust-remote-code" in record["error"] and not marker.exists()
    assert answer(capsys, "status", "--model", folder, "--trust-remote-code")[1]["model"]["standing"] == "untested"
    code, record = answer(capsys, "doctor", "--model", folder, "--trust-remote-code")
    assert marker.exists() and code == 0 and record["steps"][0]["patched"] == "right"
