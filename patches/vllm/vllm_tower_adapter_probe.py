"""The probe of vllm-tower-adapter. An engine in this process gets what TRL would send a server."""

import tempfile
from collections.abc import Iterator

import torch
import transformers

from vlfix._lab.case import Case, gap
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.shrinking import randomise
from vlfix._lab.steps.plan import Plan, adapters
from vlfix._lab.vllm_runs import checkpoint, vllm_cases

_SERVER = {"lora_config": {"max_lora_rank": 8, "max_loras": 2}, "parallel_config": {"data_parallel_size": 1}}


def _what_a_server_is_sent(family: str) -> float:
    import peft
    from trl.generation import vllm_generation
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    folder, image = checkpoint(family), Plan(family, ["s"]).media(0)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    model = randomise(peft.get_peft_model(model, adapters(model)), only="lora_")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template([{"role": "user", "content": image}], add_generation_prompt=True)
    with torch.no_grad():
        logits = model(**processor(text=[text], images=[image[0]["image"]], return_tensors="pt")).logits[0, -1]
    with tempfile.TemporaryDirectory() as sent:
        if sends_the_adapter := vllm_generation.select_adapter_sync(_SERVER, model, max_staleness=0):
            model.save_pretrained(sent)
        else:
            model.merge_and_unload().save_pretrained(sent)
            processor.save_pretrained(sent)
        options = {"dtype": "float32", "enforce_eager": True, "max_model_len": 256, "enable_lora": sends_the_adapter}
        engine = LLM(folder if sends_the_adapter else sent, **options, limit_mm_per_prompt={"image": 1, "video": 0})
        (output,) = engine.generate(
            {"prompt": text, "multi_modal_data": {"image": image[0]["image"]}},
            SamplingParams(max_tokens=1, temperature=0, logprobs=5),
            lora_request=LoRARequest("policy", 1, sent) if sends_the_adapter else None,
        )
    found = output.outputs[0].logprobs[0]
    return gap(torch.tensor([each.logprob for each in found.values()]), logits.log_softmax(-1)[list(found)])


def cases() -> Iterator[Case]:
    if has_trl(">=1.21"):
        yield from vllm_cases(_what_a_server_is_sent, "qwen2_5_vl")
