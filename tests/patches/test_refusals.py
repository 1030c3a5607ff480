"""Each refusal has three proofs: stock is wrong on that call, vlfix refuses it, and its nearest right neighbour passes.

A case takes one flag, which turns the right call into the wrong one, and returns its distance from a reference.
"""

import ast
import contextlib
import copy
import functools
import importlib.util
import re
import sys
import tempfile
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from heads import with_head
from PIL import Image
from safetensors.torch import load_file, save_file
from stacks import MEDIA, WITH_ONLINE_DPO, has, needs

import vlfix
from vlfix._lab.case import TOLERANCE, gap, relative_gap
from vlfix._lab.families.parts import FIRST_WORD, IMAGE
from vlfix._lab.models import build, logits, rollout
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.samples import ClipGrid, ImageGrid, packed, padded, samples, two_prompts
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.answers import conversation, right_mask, with_answers
from vlfix._lab.steps.plan import Plan, noise_image
from vlfix.patches.images.flash_masks_probe import flash_error
from vlfix.patches.positions.packed_samples_probe import alone
from vlfix.patches.runs.tied_head_probe import save_the_old_way

if importlib.util.find_spec("trl"):
    import datasets
    from chunking import CHUNKS, copied, sampling_error
    from edits import CHANGING, POINTS
    from row_sets import as_a_dataset
    from turn_ends import share_past_the_turn

    from vlfix._lab.resuming import trainer_in, weights
    from vlfix._lab.shrinking.processors import with_tool_calls
    from vlfix._lab.stand_ins import sharding
    from vlfix._lab.steps import tool_calls
    from vlfix._lab.steps.alone import Reference, gradient_gap
    from vlfix._lab.steps.conditions import with_qlora
    from vlfix._lab.steps.judge import judge
    from vlfix._lab.steps.offline import OfflineStep, as_they_are, offline_error, right_gradient, take_offline_step
    from vlfix._lab.steps.recorded import take_step
    from vlfix._lab.steps.rounding import MOST_TIMES_THE_ROUNDING, step_in_roundings
    from vlfix._lab.steps.tool_calls import tool_step_error
    from vlfix._lab.steps.trainers import trainer_for
    from vlfix._lab.steps.written import WrittenStep, dataset
    from vlfix._seams.trainers.rows import in_parts
    from vlfix.patches.offline.offline_imageless_rank_probe import shard
    from vlfix.patches.runs.head_scale_probe import distillation_error

ROOT = Path(vlfix.__file__).parent


@dataclass(frozen=True)
class Refusal:
    case: object
    site: str
    """The function that refuses, as `file:function`."""
    words: str
    releases: dict = field(default_factory=dict)


REFUSALS = []


def refusal(site, words, **releases):
    return lambda case: REFUSALS.append(Refusal(case, site, words, releases)) or case


def last_logits_error(family, rows, batch):
    right = torch.cat([logits(build(family), row.inputs)[:, -1] for row in rows])
    return gap(logits(build(family), batch)[:, -1], right)


def without_one_placeholder(rows, is_wrong):
    batch = padded(rows)
    if is_wrong:
        batch["input_ids"][0, (batch["input_ids"][0] == IMAGE).nonzero()[0]] = FIRST_WORD
    return batch


@refusal("merger_mismatch:_compare_totals", "placeholders", transformers=">=4.46")
def a_dummy_image_before_a_real_one(is_wrong):
    """After it, the dummy's features are simply left over. Most releases crash on both orders themselves."""
    rows = samples("idefics3", [1, ImageGrid(), 2], [6])
    pixels = rows[0].inputs["pixel_values"]
    batch = padded(rows)
    batch["pixel_values"] = torch.cat([pixels, -pixels * has(transformers="==4.57.6")])
    if is_wrong:
        batch["pixel_values"] = torch.cat([pixels, -pixels])
        rows, batch = rows[::-1], {name: value.flip(0) for name, value in batch.items()}
    return last_logits_error("idefics3", rows, batch)


@refusal("merger_mismatch:check_rows", "image tiles", transformers=">=4.46")
def rows_that_trade_images(is_wrong):
    rows = samples("idefics3", [ImageGrid(), 1, ImageGrid(), 2], [3, ImageGrid(), 2])
    batch = padded(rows)
    batch["pixel_values"] = batch["pixel_values"].flip(0) if is_wrong else batch["pixel_values"]
    return last_logits_error("idefics3", rows, batch)


@refusal("_merger_copies:scatter_when_compiling", "do not match")
def a_lost_placeholder_in_a_compiled_copy(is_wrong):
    model, ids = build("outside"), torch.tensor([[20, *[IMAGE] * 4]])
    parts = {"inputs_embeds": torch.zeros(1, 5, 48), "image_hidden_states": torch.ones(1, 4, 48)}
    right = model.inputs_merger(ids, **parts)
    torch._dynamo.reset()
    merge = torch.compile(lambda ids: model.inputs_merger(ids, **parts), backend="eager")
    return gap(merge(ids.index_fill(1, torch.tensor([1]), FIRST_WORD) if is_wrong else ids), right)


@refusal("_mergers:scatter_checked", "features for", transformers="==4.46.1")
def a_lost_placeholder_in_llava(is_wrong):
    rows = samples("llava", [1, ImageGrid(), ImageGrid(), 2], [3, ImageGrid(), 2])
    right = logits(build("llava"), padded(rows[::-1]))[:, -1].flip(0)
    return gap(logits(build("llava"), without_one_placeholder(rows, is_wrong))[:, -1], right)


@refusal("mask_length:check_lengths", "one mask entry for each id")
def a_longer_mask(is_wrong):
    (row,) = samples("qwen2_vl", [2, ImageGrid(), 3])
    mask = torch.ones(1, len(row.ids) + is_wrong).long()
    return gap(logits(build("qwen2_vl"), row.inputs | {"attention_mask": mask}), alone(build("qwen2_vl"), [row]))


@refusal("mask_length:check_token_types", "append a 0", transformers=">=5.3")
def short_token_types(is_wrong):
    batch = padded(rows := two_prompts("qwen3_vl"))
    batch["mm_token_type_ids"] = batch["mm_token_type_ids"][:, : -2 if is_wrong else None]
    return last_logits_error("qwen3_vl", rows, batch)


def kernels_that_keep_samples_apart(model):
    """Stand-ins for those of fla and causal-conv1d, which need a GPU."""
    modeling = sys.modules[type(model).__module__]
    convolve, scan = modeling.causal_conv1d_fn, modeling.torch_chunk_gated_delta_rule

    def convolve_each(states, *args, seq_idx=None, activation=None, **_):
        parts = [states] if seq_idx is None else states.split(seq_idx[0].bincount().tolist(), 2)
        return torch.cat([convolve(part, *args, activation=activation) for part in parts], 2)

    def scan_each(*states, g, beta, cu_seqlens=None, use_qk_l2norm_in_kernel=False, **_):
        sizes = [g.shape[1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
        parts = zip(*(own.split(sizes, 1) for own in (*states, g, beta)), strict=True)
        return torch.cat([scan(*own, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[0] for own in parts], 1), None

    return mock.patch.multiple(modeling, causal_conv1d_fn=convolve_each, torch_chunk_gated_delta_rule=scan_each)


def linear_pack_error(has_boundaries, has_kernels):
    model, rows = build("qwen3_5"), samples("qwen3_5", [5], [4])
    right, pack = alone(model, rows), packed(rows, 1)
    if has_boundaries:
        pack |= {"cu_seq_lens_q": torch.tensor([0, 5, 9]).int(), "seq_idx": torch.tensor([[0] * 5 + [1] * 4]).int()}
    with kernels_that_keep_samples_apart(model) if has_kernels else contextlib.nullcontext():
        return gap(logits(model, pack), right)


@refusal("packed_samples:_keep_apart", "linear attention", transformers=">=5.17")
def a_linear_pack_without_boundaries(is_wrong):
    return linear_pack_error(not is_wrong, has_kernels=True)


@refusal("packed_samples:_keep_apart", "linear attention", transformers=">=5.17")
def a_linear_pack_without_the_kernels(is_wrong):
    return linear_pack_error(True, has_kernels=not is_wrong)


@refusal("packed_samples:_keep_apart", "cannot keep these packed samples apart", transformers=">=4.53")
def a_cached_pack_that_outgrows_its_window(is_wrong):
    model, rows = build("qwen2_vl", "sdpa"), samples("qwen2_vl", [5], [4])
    config = model.model.language_model.config
    config.use_sliding_window, config.sliding_window = True, 3 if is_wrong else 8
    return gap(logits(model, packed(rows), use_cache=True), alone(model, rows))


@refusal("packed_samples:_in_one_graph", "within one graph", transformers=">=4.53")
def a_masked_pack_in_one_graph(is_wrong):
    model = build("qwen2_vl", "eager").model.language_model.eval()
    rows = samples("qwen2_vl", *([[5], [4]] if is_wrong else [[9]]))

    def hidden(forward, pack):
        mask = torch.ones_like(pack["input_ids"])
        return forward(pack["input_ids"], mask, pack["position_ids"], use_cache=False)[0]

    torch._dynamo.reset()
    found = hidden(torch.compile(model, backend="eager", fullgraph=True), packed(rows))
    return gap(found, torch.cat([hidden(model, packed([row])) for row in rows], 1))


@refusal("packed_samples:separate_samples", "ambiguous", transformers=">=4.49")
def a_pack_with_a_bare_video(is_wrong):
    """Alone, that video might be a pack or not, and gets a warning."""
    model, rows = build("qwen2_5_vl"), samples("qwen2_5_vl", [3], [ClipGrid(3, 2, 2, 0.125), 2])
    model, bare = getattr(model.model, "language_model", model.model), rows[1]
    bare.ids, bare.kinds = bare.ids[1:], bare.kinds[1:]
    bare.places = [tuple(value - 1 for value in place) for place in bare.places[1:]]

    def hidden(rows, **more):
        return model(packed(rows)["input_ids"], position_ids=packed(rows)["position_ids"], use_cache=False, **more)[0]

    rows, length = rows if is_wrong else [bare], len(bare.ids)
    causal = torch.full((1, 1, length, length), -1e9).triu(1)
    return gap(hidden(rows)[:, -length:], hidden([bare], attention_mask=causal))


@refusal("_watch:_conclude", "ignores the `images` column", trl=">=0.20,<0.24")
def a_column_that_this_trl_ignores(is_wrong):
    return WrittenStep("llava", dataset(column="images" if is_wrong else "image")).run().loss_error()


@refusal("ignored_images:refuse_empty_cells", "some rows have none", trl=">=0.20,<0.24")
def an_empty_cell(is_wrong):
    return WrittenStep("llava", dataset((1, 1, 1, None if is_wrong else 1), "image")).run().loss_error()


@refusal("prompt_truncation:_check", "would cut", trl=">=0.20,<0.26")
def a_limit_below_the_prompts_length(is_wrong):
    return WrittenStep("qwen2_5_vl", max_prompt_length=4 if is_wrong else 200).run().loss_error()


@refusal("_trls_route:_check_room_for_two", "room for one image", trl=">=0.24")
def two_images_for_blip(is_wrong):
    return judge(Plan("blip-2", ["sw" if is_wrong else "w", "t"])).worst


@refusal("continuation:along_the_batch", "Give every row an image", trl=">=0.24")
def a_text_only_row_for_mllama(is_wrong):
    return judge(Plan("mllama", ["s", "-" if is_wrong else "w"])).worst


def edited_step_error(family, edit):
    return judge(Plan(family, ["s", "w"], subclass=functools.partial(POINTS["loss"], edit))).worst


@refusal("tickets:stubs_of", "are not pixels", trl=">=0.20")
def edited_tickets(is_wrong):
    return edited_step_error("mllama", CHANGING["scale"] if is_wrong else dict)


@refusal("redeeming:_redeem", "same rows as `input_ids`", trl=">=0.20")
def tickets_of_other_rows(is_wrong):
    def subclass(cls):
        class Direct(cls):
            def _compute_loss(self, model, inputs):
                model(input_ids=inputs["prompt_ids"], pixel_values=inputs[MEDIA][: 1 if is_wrong else None])
                return super()._compute_loss(model, inputs)

        return Direct

    return judge(Plan("mllama", ["s", "s"], has_one_question=True, subclass=subclass)).worst


def with_another_last_token(batch):
    ids = batch["prompt_ids"].clone()
    ids[:, -1] += 1
    return batch | {"prompt_ids": ids}


@refusal("continuation:_by_token", "cannot be worked out", trl=">=0.20")
def an_edited_prompt_for_mllama(is_wrong):
    return edited_step_error("mllama", with_another_last_token if is_wrong else dict)


@refusal("continuation:_check_markers", "image tokens, but", trl=">=0.20")
def a_prompt_that_lost_its_markers(is_wrong):
    def blanked(batch):
        return batch | {"prompt_ids": batch["prompt_mask"] * 40}

    return edited_step_error("mllama", blanked if is_wrong else dict)


@refusal("media_route:_check_arrival", "takes no images", trl=">=0.20")
def a_forward_that_drops_the_images(is_wrong):
    def subclass(cls):
        class Dropping(cls):
            def _compute_loss(self, model, inputs):
                def forward(pixel_values, **others):
                    return model(**others, pixel_values=None if is_wrong else pixel_values)

                return super()._compute_loss(forward, inputs)

        return Dropping

    return judge(Plan("mllama", ["s", "w"], subclass=subclass)).worst


@refusal("_later_images:_check_the_mask", "an earlier turn", transformers=">=5.27", trl=">=1.20")
def a_tools_image_after_another_in_molmo(is_wrong):
    return tool_step_error("molmo2", "s s", tool_calls.RETURNED if is_wrong else None)


@refusal("tool_images:showing_the_turns_images", "forgets a prompt's video", trl=">=1.20")
def a_tools_image_after_a_video(is_wrong):
    return tool_step_error("qwen2_5_vl", "v v" if is_wrong else "s s")


@refusal("chosen_rows:_check_for_the_inputs", "would sample a row without", trl=">=1.21")
def rebuilt_rows_with_videos_in_chunks(is_wrong):
    plan = Plan("qwen2_5_vl", ["v", "v"], source="messages")
    return sampling_error(plan, "copy", CHUNKS["halves" if is_wrong else "whole"], copied)


@refusal("resume_weights:_refuse", "unloaded", trl=">=0.20")
def a_checkpoint_that_lacks_weights(is_wrong):
    with tempfile.TemporaryDirectory() as folder:
        (first := trainer_in(folder, "llava", "new", save_steps=1)).train()
        path = f"{folder}/checkpoint-1/adapter_model.safetensors"
        kept = {key: value.clone() for key, value in load_file(path).items() if not (is_wrong and "layers.1" in key)}
        save_file(kept, path, {"format": "pt"})
        (resumed := trainer_in(folder, "llava", "new"))._load_from_checkpoint(f"{folder}/checkpoint-1")
    return gap(weights(resumed.model), weights(first.model))


def ddp_gradient_error(finds_unused, _rank):
    def gradient(is_on):
        settings = {"gradient_checkpointing": is_on, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
        settings |= {"ddp_find_unused_parameters": finds_unused, "per_device_train_batch_size": 4}
        torch.manual_seed(0)
        return WrittenStep("llava", adapters="text", **settings).run().gradients[0]

    return relative_gap(gradient(True), gradient(False))


@refusal("checkpointing_mode:suit_ddps_search_for_unused_weights", "DDP cannot find unused weights", trl=">=0.20")
def unused_weights_under_reentrant_checkpointing(is_wrong):
    return max(on_two_ranks(functools.partial(ddp_gradient_error, is_wrong)))


def sharded_blind_pass_error(is_wrong, _rank):
    def subclass(cls):
        class PerceptionAware(cls):
            def _compute_loss(self, model, inputs):
                ids, mask = (torch.cat([inputs[f"prompt_{n}"], inputs[f"completion_{n}"]], 1) for n in ("ids", "mask"))
                with torch.no_grad():
                    named = {MEDIA: None} if is_wrong else {}
                    self._get_per_token_logps_and_entropies(model, ids, mask, 1, **named)
                return super()._compute_loss(model, inputs)

        return PerceptionAware

    plan = Plan("qwen2_5_vl", ["s", "w", "-", "-"], settings=sharding.arguments("fsdp2"), subclass=subclass)
    seen, reference = take_step(plan), Reference(plan)
    return max(gap(seen.loss[draw], reference.logps(row, draw)) for draw, row in seen.rows.items())


@refusal("imageless_rank:_leaves_its_images_out", "without their images", trl=">=0.24", torch=">=2.9")
def a_pass_without_images_beside_text_only_rows(is_wrong):
    return max(on_two_ranks(functools.partial(sharded_blind_pass_error, is_wrong), patience=10))


def with_cells(**cells):
    """The usual rows, with these columns in place of `image`. Each function gets the row's image."""
    rows = [row | {name: make(row["image"]) for name, make in cells.items()} for row in dataset()]
    return [{name: cell for name, cell in row.items() if name in ("prompt", "row", *cells)} for row in rows]


def error_on(rows, shown=None):
    """Against each sample alone, with the images of `shown`."""
    return WrittenStep("llava", as_a_dataset(rows), shown=shown or dataset()).run().loss_error()


def in_16_bits(image):
    return Image.fromarray(numpy.asarray(image.convert("L")).astype("uint16") * 257)


@refusal("image_loading:load_the_rows_images", "clip to 8 bits", trl=">=0.20")
def sixteen_bits_in_a_column(is_wrong):
    grey = with_cells(image=lambda image: image.convert("L").convert("RGB"))
    return error_on(with_cells(image=in_16_bits) if is_wrong else grey, shown=grey)


@refusal("image_loading:load_the_observations", "clip to 8 bits", trl=">=1.10")
def sixteen_bits_in_an_observation(is_wrong):
    def subclass(cls):
        class Grey(cls):
            def _generate(self, prompts):
                parts = [part for turns in prompts for part in turns[0]["content"] if part["type"] == "image"]
                for part in parts * is_wrong:
                    part["image"] = in_16_bits(part["image"])
                return super()._generate(prompts)

        return Grey

    with mock.patch("vlfix._lab.steps.plan.noise_image", lambda *own: noise_image(*own).convert("L").convert("RGB")):
        return judge(Plan("llava", ["s", "w"], source="environment", subclass=subclass)).worst


@refusal("image_loading:load_the_tools_images", "clip to 8 bits", trl=">=1.20")
def sixteen_bits_from_a_tool(is_wrong):
    grey = noise_image(7, (64, 128)).convert("L").convert("RGB")
    return tool_step_error("qwen2_5_vl", "s s", returned=in_16_bits(grey) if is_wrong else grey, shown=grey)


@refusal("_watch:_conclude", "`img` holds images", trl=">=0.20")
def a_column_of_another_name(is_wrong):
    rows = with_cells(**{"img" if is_wrong else "image": lambda image: image})
    return error_on([row | {"prompt": in_parts(row["prompt"], not is_wrong)} for row in rows])


@refusal("_watch:_explain", "Pass the model's processor", trl="<0.25 or >=1.20,<1.21")
@refusal("_watch:_conclude", "Pass the model's processor", trl=">=1.21")
def a_tokenizer_for_a_processor(is_wrong):
    model, processor = copy.deepcopy(tiny("qwen2_5_vl"))
    processor.tokenizer.chat_template = processor.chat_template
    if is_wrong:
        with tempfile.TemporaryDirectory() as folder:
            tower, calls = getattr(model, "visual", None) or model.model.visual, []
            tower.register_forward_hook(lambda *_: calls.append(None))
            trainer_for(Plan("qwen2_5_vl", ["s", "w"]), model, processor.tokenizer, folder).train()
        return float(not calls)
    return judge(Plan("qwen2_5_vl", ["s", "w"])).worst


@refusal("inline_pictures:move_images_to_the_column", "exactly one in every row", trl=">=0.20,<0.24 or >=0.26,<1.21")
def two_images_inside_a_prompt(is_wrong):
    trainer = "GRPO" if has(trl="<0.24") else "OnlineDPO"
    return judge(Plan("qwen2_5_vl", ["sw" if is_wrong else "w", "t"], trainer, "messages", is_lora=True)).worst


@refusal("dropped_video:has_more_than_images", "holds video", trl=WITH_ONLINE_DPO)
def a_video_in_online_dpo(is_wrong):
    rows = ["v", "v"] if is_wrong else ["s", "w"]
    return judge(Plan("qwen2_5_vl", rows, "OnlineDPO", "messages", is_lora=True)).worst


@refusal("head_scale:_refuse", "does more than scale and cap", trl=">=1.10")
def a_head_of_another_form(is_wrong):
    with with_head(type(tiny("llava")[0]), torch.relu if is_wrong else lambda logits: logits * 2):
        return distillation_error("llava")


@refusal("missing_aux_loss:_balancing_loss", "no router logits", trl=">=1.7")
def experts_that_record_no_logits(is_wrong):
    def forget(_, __, output):
        return type(output)(last_hidden_state=output.last_hidden_state)

    def make():
        model, processor = tiny("llama4")
        if is_wrong:
            model.language_model.model.register_forward_hook(forget)
        return model, processor

    return judge(Plan("llama4", ["s", "s"], maker=make)).worst


@refusal("_other_turn_ends:_cut", "samples on past the end", trl=">=1.0,<1.14.2")
def several_turns_that_run_on(is_wrong):
    return share_past_the_turn("two turns" if is_wrong else "two turns, cut")


@contextlib.contextmanager
def before_apply():
    """On stock, nothing is applied afterwards either."""
    was_applied = vlfix.status()["rotary-precision"].state == "applied"
    vlfix.undo()
    yield
    if was_applied:
        vlfix.apply(strict=True)


@refusal("tied_head:refuse_a_random_head", "got a random head", transformers=">=5.27")
def a_tied_head_that_was_loaded_first(is_wrong):
    model = build("qwen3_vl")
    with tempfile.TemporaryDirectory() as folder:
        save_the_old_way(model, Path(folder))
        with before_apply():
            loaded = type(model).from_pretrained(folder)
            if not is_wrong:  # the usual way to train an untied head
                loaded.lm_head.weight.data.copy_(loaded.get_input_embeddings().weight)
    return gap(loaded.lm_head.weight, model.get_input_embeddings().weight)


@refusal("rotary_precision:_recover", "cast to torch.bfloat16 before", trl=">=0.20")
def a_rotary_layer_that_cannot_be_built_again(is_wrong):
    class PrivateRotaryEmbedding(torch.nn.Module):
        def __init__(self, base):
            super().__init__()
            vars(self).update({} if is_wrong else {"base": base})
            self.register_buffer("inv_freq", base ** -torch.linspace(0, 1, 8), persistent=False)

        def forward(self, positions):
            return (positions[:, None] * self.inv_freq.float()).cos()

    with before_apply():
        model = build("llava")
        model.extra = PrivateRotaryEmbedding(500.0).to(torch.bfloat16)
    WrittenStep("llava", model=model).run()
    return gap(model.extra(torch.arange(1000)), PrivateRotaryEmbedding(500.0)(torch.arange(1000)))


@refusal("flash_masks:_refuse", "Flash attention", transformers=">=4.50,<5.27")
def an_image_in_gemma3_with_flash_attention(is_wrong):
    return flash_error("gemma3", has_an_image=is_wrong)


@refusal("flash_masks:refuse_a_tower_with_dense_masks", "Flash attention", transformers=">=4.53,<5.22")
def an_image_in_mllama_with_flash_attention(is_wrong):
    if has(transformers="<5") and not is_wrong:  # there Mllama's text model crashes with it too
        return flash_error("llava", has_an_image=True)
    return flash_error("mllama", has_an_image=is_wrong)


@refusal("quantised_inputs:_check_the_input", "quantised weight", transformers=">=5.27", trl=">=1.20")
def a_quantised_patch_embedding(is_wrong):
    plan = with_qlora(Plan("cosmos3_edge", ["s", "s"]), "uint8" if is_wrong else "bfloat16")
    return float(step_in_roundings(plan) >= MOST_TIMES_THE_ROUNDING)


@refusal("bad_rows:_blame", "row 0 .*spells out the placeholder", trl=">=0.20")
def a_placeholder_in_the_text(is_wrong):
    plan = Plan("qwen2_5_vl", ["s", "s"])
    prompt = [{"role": "user", "content": tiny(plan.family)[1].image_token * is_wrong + "Hi"}]
    rows = [{"row": row, "prompt": prompt, "image": plan.media(row)[0]["image"]} for row in (0, 1)]
    return judge(Plan(plan.family, plan.rows, has_one_question=True, dataset=as_a_dataset(rows))).worst


@refusal("tool_images:_check_the_template", "leaves images out of tool messages", trl=">=1.20")
def a_template_without_a_tools_images(is_wrong):
    def with_that_template(processor):
        processor = with_tool_calls(processor)
        each_part = "for c in m['content']"
        skipping = f"{each_part} if m.role != 'tool' or c.type != 'image'"
        processor.chat_template = processor.chat_template.replace(each_part, skipping)
        return processor

    with mock.patch.object(tool_calls, "with_tool_calls", with_that_template):
        return tool_step_error("qwen2_5_vl", "s s", tool_calls.RETURNED if is_wrong else None)


@refusal("tool_images:_check_the_numbering", "in another way when the row has more", trl=">=1.20")
def a_tools_image_in_a_family_that_numbers_them(is_wrong):
    return tool_step_error("minicpmv4_6", "s s", tool_calls.RETURNED if is_wrong else None)


@refusal("_sliding_completions:_check_the_length", "sees only the last", transformers=">=5.27", trl=">=1.20")
def a_completion_that_outgrows_unlimited_ocrs_window(is_wrong):
    """The longest completion has five tokens, and its last is scored from the four before it."""

    def maker():
        model, processor = tiny("unlimited_ocr")
        for config in (model.config.get_text_config(), model.model.language_model.config):
            config.sliding_window = 3 if is_wrong else 4
        return model, processor

    return judge(Plan("unlimited_ocr", ["s", "s"], maker=maker)).worst


@refusal("several_returns:_layouts", "cannot be told", transformers=">=4.52,<5.18", trl=">=0.20")
def several_returns_of_adjacent_tiled_images(is_wrong):
    model, processor = tiny("llava_next")
    texts = [processor.image_token + " " * (not is_wrong) + processor.image_token + "a", processor.image_token + "b"]
    images = [[noise_image(0, (64, 64)), noise_image(1, (192, 64))], [noise_image(2, (64, 128))]]
    batch = dict(processor(text=texts, images=images, padding=True, return_tensors="pt"))
    right = rollout(model, batch, 1)[1].repeat_interleave(2, 0)
    return gap(rollout(model, batch, 1, do_sample=True, num_return_sequences=2)[1], right)


def offline_error_on(edit, trainer="SFT", source="column"):
    """Against each sample alone, as it was before the edit."""
    plan = Plan("llava", ["s", "w"], source=source, settings={"remove_unused_columns": False})
    step = OfflineStep(plan, trainer, stored=lambda rows: as_they_are(list(map(edit, rows))))
    return offline_error(step)


@refusal("_examples:with_media_in_place", "media in an answer", trl=">=0.22")
def an_image_in_an_answer(is_wrong):
    def stored(rows):
        for row in rows:
            image = row["prompt"][0]["content"].pop(0)
            image["image"].save(path := tempfile.mkstemp(".png", dir=folder)[1])
            row["completion" if is_wrong else "prompt"][0]["content"].insert(0, image | {"image": path})
        return datasets.Dataset.from_list(rows)

    with tempfile.TemporaryDirectory() as folder:
        return offline_error(OfflineStep(Plan("llava", ["s", "w"], source="messages"), stored=stored))


@refusal("_examples:check_the_cut", "cut into the media of row", trl=">=0.22")
def a_max_length_inside_an_image(is_wrong):
    return offline_error(OfflineStep(Plan("llava", ["s", "s"]), labels="all", max_length=6 if is_wrong else 200))


@refusal("_watch:_conclude", "`pictures` holds images", trl=">=0.22")
def a_column_of_another_name_in_sft(is_wrong):
    def renamed(row):
        row["prompt"][0]["content"].pop(0)
        return {"pictures": row.pop("images"), **row}

    def stored(rows):
        return datasets.Dataset.from_list(list(map(renamed if is_wrong else dict, rows)))

    return offline_error(OfflineStep(Plan("llava", ["s", "w"]), stored=stored))


@refusal("_watch:_conclude", "Pass the model's processor", trl=">=0.22")
def a_tokenizer_for_sft(is_wrong):
    def subclass(cls):
        def made(processing_class, **others):
            processing_class.tokenizer.chat_template = processing_class.chat_template
            return cls(processing_class=processing_class.tokenizer if is_wrong else processing_class, **others)

        return made

    plan = Plan("llava", ["s", "w"], source="messages", subclass=subclass, maker=lambda: copy.deepcopy(tiny("llava")))
    return offline_error(OfflineStep(plan))


@refusal("image_loading:load_an_examples_images", "clip to 8 bits", trl=">=0.22")
def sixteen_bits_in_sft(is_wrong):
    with mock.patch("vlfix._lab.steps.plan.noise_image", lambda *own: noise_image(*own).convert("L").convert("RGB")):
        return offline_error_on(lambda row: row | {"images": [in_16_bits(row["images"][0])]} if is_wrong else row)


@refusal("_collating:_check_for_a_suffix", "the token that it is to predict", trl=">=0.22")
def whole_conversations_for_paligemma(is_wrong):
    return offline_error(OfflineStep(Plan("paligemma", ["s", "w"]), labels="all" if is_wrong else "completion"))


@refusal("assistant_only:_marking_template", "needs a chat template", trl=">=0.22,<1.4")
def answers_alone_with_a_template_that_marks_none(is_wrong):
    def unmarked(processor, **options):
        processor = with_answers(processor, **options)
        processor.chat_template = re.sub("{% (end)?generation %}" if is_wrong else "$^", "", processor.chat_template)
        return processor

    with mock.patch("vlfix._lab.steps.offline.with_answers", unmarked):
        return offline_error(OfflineStep(Plan("llava", ["s", "w"]), labels="assistant"))


@refusal("assistant_mask:_start_among", "rewrites an assistant's turn", transformers=">=4.54,<5.18")
def an_image_inside_a_marked_answer(is_wrong):
    processor, talk = with_answers(tiny("llava")[1]), conversation(1)
    if is_wrong:
        talk[1]["content"] = [{"type": "text", "text": f"Like {processor.image_token} this"}]
        talk.append({"role": "user", "content": [talk[0]["content"].pop(0)]})
        processor.chat_template = processor.chat_template.replace(f"'image' %}}{processor.image_token}", "'image' %}")
    asked = dict.fromkeys(("tokenize", "return_dict", "return_assistant_tokens_mask"), True)
    output = processor.apply_chat_template(talk, **asked)
    return float(output["assistant_masks"][0] != right_mask(processor, output["input_ids"][0]))


@refusal("pixel_budget:refuse_an_unmet_budget", "does not take max_pixels", transformers=">=4.49")
def a_pixel_budget_for_a_tower_of_one_size(is_wrong):
    processor, budget = copy.deepcopy(tiny("llava")[1]), 16**2 if is_wrong else 512**2
    processor.image_processor.max_pixels = budget
    pixels = processor(text=[processor.image_token], images=[noise_image(0, (64, 64))], return_tensors="pt")
    return float(pixels["pixel_values"][0, 0].numel() > budget)


def sharded_dpo_error(is_wrong, _rank):
    step = OfflineStep(Plan("qwen2_5_vl", ["s", "-" if is_wrong else "w"], source="messages"), "DPO")
    return gradient_gap(take_offline_step(step, shard), right_gradient(step))


@refusal("offline_imageless_rank:_add_blank_media", "lacks the media", trl=">=0.20,<0.29", torch=">=2.9")
def a_rank_without_an_image_in_early_dpo(is_wrong):
    return max(on_two_ranks(functools.partial(sharded_dpo_error, is_wrong), patience=10))


# Stock crashes on every step of these families, which is dropped-inputs.
OF_MLLAMA = "`aspect_ratio_ids` must be provided|The size of tensor a .* must match"
OF_LLAMA_4 = "m1 and m2 to have the same dtype|unsupported ScalarType BFloat16"
STOCK_ERRORS = {
    "a_dummy_image_before_a_real_one": "shape mismatch: value tensor|features and image tokens do not match",
    "a_limit_below_the_prompts_length": "Mismatch in `image` token count|too small for the protected tokens",
    "a_linear_pack_without_the_kernels": "can't keep packed sequences apart",
    "a_longer_mask": "The shape of the mask",
    "a_lost_placeholder_in_a_compiled_copy": "shape mismatch: value tensor",
    "a_lost_placeholder_in_llava": "Image features and image tokens do not match",
    "a_max_length_inside_an_image": "Mismatch in `image` token count",
    "a_pack_with_a_bare_video": "the number of sizes provided",
    "a_pass_without_images_beside_text_only_rows": "the ranks fell out of step",
    "a_placeholder_in_the_text": "out of bounds for dimension 0|tokens in the prompts should be|^StopIteration",
    "a_prompt_that_lost_its_markers": OF_MLLAMA,
    "a_rank_without_an_image_in_early_dpo": "KeyError: 'images'",
    "a_template_without_a_tools_images": "tokens in the prompts should be the same",
    "a_text_only_row_for_mllama": f"{OF_MLLAMA}|is invalid for input of size|at least one image per sample",
    "a_tokenizer_for_a_processor": "'pixel_values'|unexpected keyword argument 'images'",
    "a_tools_image_after_a_video": "'NoneType' object is not an iterator",
    "a_tools_image_after_another_in_molmo": "`mm_token_type_ids` is required",
    "a_tools_image_in_a_family_that_numbers_them": "`model_kwargs` are not used by the model",
    "a_video_in_online_dpo": "but no videos were passed",
    "an_edited_prompt_for_mllama": OF_MLLAMA,
    "an_empty_cell": "Invalid input type",
    "an_image_in_mllama_with_flash_attention": "no attribute 'is_causal'",
    "answers_alone_with_a_template_that_marks_none": "Assistant-only loss is not yet supported",
    "edited_tickets": OF_MLLAMA,
    "experts_that_record_no_logits": OF_LLAMA_4,
    "short_token_types": "The shape of the mask",
    "tickets_of_other_rows": OF_MLLAMA,
    "two_images_for_blip": "no attribute 'last_hidden_state'",
    "two_images_inside_a_prompt": "shapes cannot be multiplied|but no images were passed",
    "unused_weights_under_reentrant_checkpointing": "mark a variable ready only once",
    "an_image_in_an_answer": "no attribute 'eos_token'|tokens in the prompts should be the same",
}
"""The crashes that count as proof. Any other error on stock may be the test's own."""


@pytest.mark.parametrize("entry", [pytest.param(e, id=e.case.__name__, marks=needs(**e.releases)) for e in REFUSALS])
def test_a_refusal(entry):
    try:
        distance = entry.case(True)
    except Exception as error:
        expected = STOCK_ERRORS.get(entry.case.__name__)
        assert expected and re.search(expected, f"{type(error).__name__}: {error}"), (
            "stock ends with an error that is not this call's own"
        )
    else:
        assert distance >= TOLERANCE, "stock gets this call right"
    vlfix.apply(strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert entry.case(False) < TOLERANCE
    with pytest.raises((ValueError, RuntimeError), match=f"vlfix: .*{entry.words}") as caught:
        entry.case(True)
    file, function = entry.site.split(":")
    frames = "".join(traceback.format_exception(caught.value))
    assert "_assert_async" in frames or (f"{file}.py" in frames and f"in {function}" in frames)


# These need vLLM. `tests/integrations/vllm` has their proofs.
WITH_VLLM = {"vllm_markers:in_the_request", "vllm_prompts:_check_lengths", "vllm_prompts:_check"}
WITH_VLLM |= {"vllm_prompts:_refuse_videos", "vllm_prompts:place_the_features"}
WITH_VLLM |= {"vllm_settings:refuse_what_a_server_cannot_get", "vllm_stale_features:check_the_server"}
WITH_VLLM |= {"dropped_inputs:refuse_pairs_without_images", "vllm_settings:_normalise_as_the_trainer_does"}

# These need a decoder. `tests/integrations/video` has their proofs.
WITH_FILES = {"_frames:_sampler", "_frames:size_for", "_options:merged", "video_files:_joined"}
WITH_FILES |= {"_row_clips:_source_of", "_row_clips:_loaded_frames", "_row_clips:_clip"}
WITH_FILES |= {"video_files:load_an_examples_videos", "video_files:load_the_rows_videos"}

REFUSING_HELPERS = ("assert_in_graph", "stop_together")


def refusing_functions():
    paths = [path for folder in ("patches", "_seams") for path in (ROOT / folder).rglob("*.py")]
    for path in [path for path in paths if not path.stem.endswith("_probe")]:
        for function in [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef)]:
            calls = [node.exc for node in ast.walk(function) if isinstance(node, ast.Raise)]
            asserts = [node for node in ast.walk(function) if getattr(node, "id", "") in REFUSING_HELPERS]
            if asserts or any(isinstance(call, ast.Call) for call in calls):
                yield f"{path.stem}:{function.name}"


def test_every_refusal_has_its_proofs():
    elsewhere = WITH_VLLM | WITH_FILES | {"ranks:stop_together"}
    assert set(refusing_functions()) == {entry.site for entry in REFUSALS} | elsewhere
