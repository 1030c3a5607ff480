"""Python's and torch's own tools, on patched classes."""

import copy
import inspect
import pickle
import threading

import pytest
import torch
import transformers
from architectures import llama, tiny
from side_by_side import assert_unharmed
from stacks import has, needs, slow_before_5

from vlfix._lab.models import as_if_with_adapters, backward, build, enable_checkpointing, logits, noise, train_only
from vlfix._lab.samples import two_prompts

IDS = torch.arange(20, 32)[None]
MODELS = {"llama": llama, "qwen2_vl": lambda: build("qwen2_vl")}
OLD_TORCH = has(torch="<2.7")  # two of its tools fail on stock, and must fail alike with vlfix


@pytest.mark.parametrize("name", MODELS)
def test_pickle_and_deepcopy(name):
    def program():
        model = MODELS[name]()
        saved = pickle.dumps((model, model.forward, type(model).generate))
        return b"vlfix." in saved, pickle.loads(saved)[1](IDS).logits, copy.deepcopy(model)(IDS).logits

    assert_unharmed(program)


@pytest.mark.parametrize("name", MODELS)
def test_inspect(name):
    def described(function):
        bottom = inspect.unwrap(function)
        facts = (inspect.signature(function), inspect.getfullargspec(function)[:3], bottom.__code__.co_filename)
        return inspect.getsource(function), function.__qualname__, function.__doc__, *map(str, facts)

    def program():
        model = MODELS[name]()
        functions = [cls.forward for cls in dict.fromkeys(map(type, model.modules()))]
        return [inspect.getsource(function) for function in functions], described(type(model).generate)

    assert_unharmed(program)


def test_stepping_past_a_decorator():
    def program():
        model, modes = llama().eval(), []
        model.register_forward_hook(lambda *_: modes.append(torch.is_grad_enabled()))
        for beneath in (model.generate.__wrapped__, inspect.unwrap(model.generate)):
            beneath(model, IDS, max_new_tokens=1)
        return modes

    assert assert_unharmed(program)[-1] is True


@needs(transformers=">=4.45,<5")
def test_fx():
    def program():
        from transformers.utils.fx import symbolic_trace

        batch = {"input_ids": IDS, "decoder_input_ids": IDS}
        return symbolic_trace(tiny("t5").eval(), input_names=list(batch))(**batch)["logits"]

    assert_unharmed(program)


@needs(transformers=">=4.53")
@pytest.mark.parametrize("tool", ["compile", "export"])
@pytest.mark.parametrize("name", MODELS)
@slow_before_5
def test_one_graph(name, tool):
    def program():
        model = MODELS[name]().train(tool == "compile")
        positions = torch.arange(12).expand(*[3] * (name != "llama"), 1, 12).clone()
        batch = {"input_ids": IDS, "attention_mask": IDS * 0 + 1, "position_ids": positions, "use_cache": False}
        if tool == "export":
            return torch.export.export(model, (), batch, strict=False).module()(**batch).logits
        return torch.compile(model, fullgraph=True, backend="eager")(**batch).logits

    assert_unharmed(program, raises="RuntimeError" if OLD_TORCH and tool == "export" else None)


@needs(transformers=">=4.53")
@pytest.mark.slow
def test_compiling_a_checkpointed_model_whose_tower_is_frozen():
    def program():
        model = as_if_with_adapters(train_only(build("llava"), towers=False))
        enable_checkpointing(model)
        return backward(model, logits(torch.compile(model, backend="aot_eager"), two_prompts("llava")[0].inputs))

    assert_unharmed(program, raises="BackendCompilerFailed" if OLD_TORCH else None)


def test_a_module_that_refers_back_to_its_model():
    def program():
        model = llama().eval()
        model.lm_head.owner = model
        return model.generate(IDS, max_new_tokens=2)

    assert_unharmed(program, seconds=5)


def test_a_subclassed_model():
    def program():
        class Steered(transformers.LlamaForCausalLM):
            def forward(self, input_ids=None, use_cache=None, steer=0.0, **options):
                output = super().forward(input_ids=input_ids, use_cache=use_cache, **options)
                output.logits = output.logits + steer * torch.arange(112)
                return output

            def generate(self, prompt, **options):
                return super().generate(inputs=prompt, steer=0.1, **options)

        return llama(Steered).eval().generate(prompt=IDS, max_new_tokens=3)

    assert_unharmed(program)


def test_a_third_party_layer_whose_frequencies_are_not_rotary():
    def program():
        class Sinusoids(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("inv_freq", 1 / 100 ** (torch.arange(8).float() / 8), persistent=False)
                self.out = torch.nn.Linear(8, 2)

            def forward(self, places):
                return self.out(torch.outer(places.type_as(self.inv_freq), self.inv_freq).sin())

        globals()["Sinusoids"] = Sinusoids  # beside its model, as in a modeling file

        class Timed(transformers.PreTrainedModel):
            pass

        return Sinusoids().bfloat16()(torch.arange(5))

    assert_unharmed(program)


def _in_threads(*functions):
    results = {}
    threads = [threading.Thread(target=lambda f=function: results.update({f: f()})) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[function] for function in functions]


@needs(transformers=">=4.46")
def test_two_threads_in_one_tower():
    def program():
        tower, barrier = build("idefics3").eval().model.vision_model, threading.Barrier(2, timeout=20)
        masks = torch.ones(2, 1, 4, 4).bool()
        masks[1, :, 2:] = False
        runs = [lambda mask=mask: tower(noise(1, 3, 16, 16, seed=0), patch_attention_mask=mask)[0] for mask in masks]
        alone = [run() for run in runs]
        for layer in (tower.embeddings.patch_embedding, tower.embeddings.position_embedding):
            layer.register_forward_hook(lambda *_: [barrier.wait(), None][1])
        return [found.equal(right) for found, right in zip(_in_threads(*runs), alone, strict=True)]

    assert assert_unharmed(program) == [True, True]


def test_training_stays_checkpointed_while_another_thread_generates():
    def program():
        model, runs = llama().train(), []
        enable_checkpointing(model)
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(torch.is_grad_enabled()))

        def train_meanwhile(_, scores):
            _in_threads(lambda: model(IDS, use_cache=False).logits.sum().backward())
            return scores

        model.generate(IDS, max_new_tokens=1, use_cache=False, logits_processor=[train_meanwhile])
        return sum(runs)

    assert assert_unharmed(program) == 2  # the forward and its replay
