"""Real vLLM beside the trainer. Each family's engine gets one process, in which all its runs take place."""

import contextlib
import copy
import functools
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from side_by_side import assert_unharmed
from stacks import needs

import vlfix
from vlfix._lab.ranks import in_a_process
from vlfix._lab.steps.plan import Plan, noise_image
from vlfix._lab.steps.trainers import trainer_for
from vlfix._lab.vllm_runs import ONLY_BYTES, _engine, checkpoint, sampling_gaps, vllm_trainer, worst_gap
from vlfix.patches.images.image_loading_probe import on_a_transparent_page

GEMMA3 = pytest.param("gemma3", marks=needs(transformers="<5.27"))  # there this vLLM cannot start with it
FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "idefics3", "smolvlm", GEMMA3)  # this vLLM cannot import LLaVA


def apart(function, *arguments):
    return in_a_process(functools.partial(function, *arguments))


def three_steps(family):
    runs = {}
    for is_lora in (False, True):
        settings = {"max_steps": 3, "learning_rate": 1e-2, "per_device_train_batch_size": 8}
        trainer = vllm_trainer(Plan(family, ["sw", "t", "-", "s"], is_lora=is_lora, settings=settings))
        before = [weight.detach().clone() for weight in trainer.model.parameters()]
        runs[is_lora] = [float(gaps.abs().max()) for gaps in sampling_gaps(trainer)]
        assert not all(map(torch.equal, before, trainer.model.parameters()))
    return runs


@pytest.mark.parametrize("family", FAMILIES)
def test_after_each_sync_for_full_and_lora(patched, family):
    runs = apart(three_steps, family)
    assert [len(gaps) for gaps in runs.values()] == [3, 3]
    assert max(map(max, runs.values())) < 1e-4, runs


def fewer_pixels(_, processor):
    size = processor.image_processor.size
    processor.image_processor.size = type(size)(shortest_edge=28**2, longest_edge=4 * 28**2)


def with_fewer_pixels():
    return worst_gap(vllm_trainer(Plan("qwen2_5_vl", ["s", "w"]), fewer_pixels))


def test_a_limit_on_pixels_reaches_both_sides(patched):
    assert apart(with_fewer_pixels) < 1e-4


def test_prompts_that_differ_stop_the_run():
    assert apart(with_fewer_pixels) > 0.01
    vlfix.apply(skip=["vllm-settings"], strict=True)
    with pytest.raises(ValueError, match=r"score \d+ prompt tokens where vLLM made \d+.*max_pixels"):
        apart(with_fewer_pixels)


def with_a_video():
    return worst_gap(vllm_trainer(Plan("qwen2_5_vl", ["v", "s"], source="messages")))


def sees_a_video():
    trainer, calls = vllm_trainer(Plan("qwen2_5_vl", ["v", "v"], source="messages")), []
    trainer.model.model.visual.register_forward_hook(lambda *_: calls.append(1))
    with contextlib.suppress(RuntimeError, ValueError, IndexError):
        trainer.train()
    return bool(calls)


def test_a_video_is_refused():
    assert not apart(sees_a_video)
    vlfix.apply(strict=True)
    with pytest.raises(ValueError, match="no videos"):
        apart(with_a_video)


def on_transparent_files(folder):
    trainer = vllm_trainer(Plan("qwen2_5_vl", ["s", "s"]))
    on_a_transparent_page(noise_image(1, (64, 64)).convert("L")).save(path := f"{folder}/a.png")
    trainer.train_dataset = [{"prompt": [{"role": "user", "content": "Hi"}], "image": path} for _ in range(2)]
    return worst_gap(trainer)


def test_vllm_gets_the_image_that_the_loss_gets(patched, tmp_path):
    assert apart(on_transparent_files, tmp_path) < 1e-4


def with_image_options():
    options = {"chat_template_kwargs": {"processor_kwargs": {"image_mean": [0.1, 0.2, 0.9]}}}
    return worst_gap(vllm_trainer(Plan("qwen2_5_vl", ["s", "w"], settings=options)))


def test_image_options_reach_both_sides(patched):
    assert apart(with_image_options) < 1e-4


def pairs_see_their_images(rows):
    folder, calls = checkpoint("qwen2_5_vl"), []
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    model.model.visual.register_forward_hook(lambda *_: calls.append(1))
    settings = {"use_vllm": True, "vllm_mode": "colocate", "generation_kwargs": {"logit_bias": ONLY_BYTES}}
    plan = Plan(
        "qwen2_5_vl",
        rows,
        "OnlineDPO",
        "column" if "s" in rows else "messages",
        settings=settings | {"max_length": 512},
    )
    with mock.patch("trl.experimental.online_dpo.online_dpo_trainer.LLM", _engine):
        trainer = trainer_for(
            plan, model, transformers.AutoProcessor.from_pretrained(folder), folder, ref_model=copy.deepcopy(model)
        )
    trainer.train()
    return bool(calls)


@needs(trl="<1.21")  # which has no online DPO
def test_online_dpo_is_refused_only_with_images():
    assert not apart(pairs_see_their_images, ["s", "s"])
    vlfix.apply(strict=True)
    assert not apart(pairs_see_their_images, ["-", "-"])
    with pytest.raises(ValueError, match="without their images"):
        apart(pairs_see_their_images, ["s", "s"])


def later_turn(family):
    """After a first answer, a second image arrives. The ids are put together as a tool loop does it."""
    trainer, images = vllm_trainer(Plan(family, ["s", "s"])), [noise_image(1, (64, 64)), noise_image(2, (192, 64))]

    def turn(image):
        content = [{"type": "image", "image": image}, {"type": "text", "text": "And?"}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        output = trainer.processing_class.apply_chat_template([[{"role": "user", "content": content}]], **options)
        return output["input_ids"][0].tolist()

    ids, stock, seen = [*turn(images[0]), 170, 171, 33, *turn(images[1])], trainer.vllm_generation.generate, []

    def generate(**options):
        seen.extend(stock(prompts=[ids], images=[images], num_generations=1)[0])
        return stock(**options)

    trainer.vllm_generation.generate = generate
    sampling_gaps(trainer)
    return ids, seen


@pytest.mark.parametrize("family", ["idefics3", GEMMA3])
def test_a_later_turn(patched, family):
    ids, seen = apart(later_turn, family)
    assert seen == [ids]


def completions(rows, **options):
    trainer, drawn = vllm_trainer(Plan("qwen2_5_vl", rows, source="messages", settings=options)), []
    trainer.reward_funcs = [lambda completion_ids, **_: drawn.extend(completion_ids) or [0.0] * len(completion_ids)]
    sampling_gaps(trainer)
    return drawn


def test_the_users_sampling_options_keep_their_effect(patched):
    options = {"logit_bias": {"7": 100.0}, "max_tokens": 3}
    assert in_a_process(functools.partial(completions, ["s", "w"], generation_kwargs=options)) == [[7, 7, 7]] * 4


def test_a_run_with_no_image_samples_as_on_stock():
    def program():
        sys.stdout = sys.__stdout__
        return completions(["-", "-"], generation_kwargs={"seed": 0})

    assert_unharmed(program)


def verified():
    trainer = vllm_trainer(Plan("qwen2_5_vl", ["s", "w"], settings={"generation_kwargs": {"logit_bias": ONLY_BYTES}}))
    verification = vlfix.verify(trainer)
    trainer.train()
    return verification["rollout"]


def test_verify_stops_the_stock_run_and_passes_the_patched_one():
    with pytest.raises(vlfix.VerificationError, match=r"(?s)and vLLM had \d+.*vllm-prompts"):
        apart(verified)
    vlfix.apply(strict=True)
    check = apart(verified)
    assert check.verdict == "passed" and check.figure < 1e-4


def verified_with_other_pixels():
    def edit(_, processor):
        processor.image_processor.image_mean = [0.1, 0.2, 0.9]

    vlfix.verify(trainer := vllm_trainer(Plan("qwen2_5_vl", ["s", "w"]), edit))
    trainer.train()


def test_verify_compares_the_log_probs():
    vlfix.apply(skip=["vllm-settings"], strict=True)
    with pytest.raises(vlfix.VerificationError, match=r"(?s)different log-probs \(.*vllm-settings"):
        apart(verified_with_other_pixels)


def test_vlfix_does_not_import_vllm():
    script = "import sys, vlfix; vlfix.apply(strict=True); vlfix.status(); sys.exit('vllm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
