"""A real `trl vllm-serve`, in a process of its own, on loopback.

Its weight transfer needs NCCL, so a stand-in leaves that out. The server keeps the weights that both sides loaded.
"""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest
import requests
import torch
from stacks import has, needs
from trl.generation.vllm_client import VLLMClient

import vlfix
from vlfix._lab.shrinking import tiny
from vlfix._lab.shrinking.configs import VOCABULARY
from vlfix._lab.steps.plan import Plan
from vlfix._lab.vllm_runs import checkpoint, sampling_gaps, vllm_trainer

HAS_TRLS_OWN_SERVER = has(trl="<1.11")
STOCK_SERVER = ("-m", "trl.scripts.vllm_serve")
PATCHED_SERVER = (
    "-c",
    "import vlfix; vlfix.apply(); from trl.scripts import vllm_serve as serve; "
    "serve.main(*serve.make_parser().parse_args_and_config())",
)


@contextlib.contextmanager
def serving(family, log, start=STOCK_SERVER):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce_eager true --max_model_len 1024"
    command = [sys.executable, *start, "--model", checkpoint(family), *options.split()]
    variables = {name: value for name, value in os.environ.items() if name != "TQDM_DISABLE"}  # it crashes vLLM
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=variables, start_new_session=True)
    try:
        deadline = time.monotonic() + 400
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(requests.ConnectionError):
                requests.get(f"http://127.0.0.1:{port}/health")
                break
            time.sleep(0.5)
        else:
            pytest.fail(log.read_text()[-3000:])
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture(scope="module")
def grid_server(tmp_path_factory):
    with serving("qwen2_5_vl", tmp_path_factory.mktemp("server") / "log") as url:
        yield url


@pytest.fixture(autouse=True)
def no_weight_transfer(monkeypatch):
    for name in ("init_communicator", "update_named_param", "update_named_params", "_check_weight_transfer"):
        monkeypatch.setattr(VLLMClient, name, lambda *_, **__: None, raising=False)
    engine = "trl.generation.vllm_generation.VLLMGeneration._init_weight_transfer_engine"
    monkeypatch.setattr(engine, lambda _: mock.Mock(), raising=False)
    send = functools.partialmethod(requests.Session.request, timeout=40)  # a server that has died never answers
    monkeypatch.setattr(requests.Session, "request", send)
    monkeypatch.setattr("trl.generation.vllm_client.Retry", lambda **_: 0)


def trainer_at(url, family, *edit, **options):
    settings = {"vllm_mode": "server", "vllm_server_base_url": url, "per_device_train_batch_size": 8}
    return vllm_trainer(Plan(family, ["sw", "t", "-", "s"], settings=settings | {"generation_kwargs": options}), *edit)


def gap(trainer):
    """The server reports log-probs after the markers' bias, so the trainer's head gets that bias too."""
    config = trainer.model.config
    markers = [token for kind in ("image", "video") if (token := getattr(config, f"{kind}_token_id", None))]
    stock = trainer._get_per_token_logps_and_entropies

    def scoring(model, ids, mask, kept, *_, **media):
        known = ("pixel", "grid", "token_type")
        if media.get("images"):  # from TRL 1.21
            media = trainer._get_image_inputs(media["images"], ids)
        media = {name: v for name, v in media.items() if v is not None and any(word in name for word in known)}
        logits = model(input_ids=ids, attention_mask=mask, **media).logits[:, -kept - 1 : -1].clone()
        logits[..., markers] -= 100
        return logits.log_softmax(-1).gather(2, ids[:, -kept:, None])[..., 0], None, None

    trainer._get_per_token_logps_and_entropies = lambda *args, **own: (stock if torch.is_grad_enabled() else scoring)(
        *args, **own
    )
    return float(sampling_gaps(trainer)[0].abs().max())


def test_the_server_samples_from_the_prompt_that_is_scored(patched, grid_server):
    assert gap(trainer_at(grid_server, "qwen2_5_vl")) < 1e-4


def test_a_marker_beside_the_users_bias(patched, grid_server):
    marker, drawn = tiny("qwen2_5_vl")[0].config.image_token_id, []
    bias = {token: -100.0 for token in range(VOCABULARY) if token not in (5, marker)}
    options = {"allowed_token_ids": [5, marker]} if HAS_TRLS_OWN_SERVER else {"logit_bias": bias}
    trainer = trainer_at(grid_server, "qwen2_5_vl", **options)
    trainer.reward_funcs = [lambda completion_ids, **_: drawn.extend(completion_ids) or [0.0] * len(completion_ids)]
    sampling_gaps(trainer)
    assert {token for ids in drawn for token in ids} == {5}


@pytest.mark.skipif(not HAS_TRLS_OWN_SERVER, reason="vLLM's own server takes one")
def test_a_bias_that_would_hang_the_server_is_refused(patched, grid_server):
    with pytest.raises(ValueError, match="hangs on a logit_bias"):
        sampling_gaps(trainer_at(grid_server, "qwen2_5_vl", logit_bias={5: -1.0}))


def test_settings_that_cannot_be_sent_stop_the_run(patched, grid_server):
    def edit(_, processor):
        size = processor.image_processor.size
        processor.image_processor.size = type(size)(shortest_edge=28**2, longest_edge=4 * 28**2)

    with pytest.warns(vlfix.VlfixWarning, match="size"), pytest.raises(ValueError, match="where vLLM made"):
        sampling_gaps(trainer_at(grid_server, "qwen2_5_vl", edit))


def test_another_mean_stops_the_run(grid_server):
    def edit(_, processor):
        processor.image_processor.image_mean = [0.1, 0.2, 0.9]

    vlfix.apply(skip=["vllm-settings"], strict=True)
    assert gap(trainer_at(grid_server, "qwen2_5_vl", edit)) > 0.01
    vlfix.apply(only=["vllm-settings"], strict=True)
    with pytest.raises(ValueError, match="its own image_mean"):
        gap(trainer_at(grid_server, "qwen2_5_vl", edit))


def two_steps(url, trains_the_tower):
    trainer = trainer_at(url, "qwen2_5_vl", lambda model, _: model.model.visual.requires_grad_(trains_the_tower))
    trainer.args.max_steps = 2
    return sampling_gaps(trainer)


@pytest.mark.skipif(not HAS_TRLS_OWN_SERVER, reason="vLLM's own server forgets its features when asked")
def test_an_image_that_comes_up_again_needs_vlfix_in_trls_server(patched, grid_server, tmp_path):
    assert len(two_steps(grid_server, trains_the_tower=False)) == 2
    with pytest.raises(ValueError, match=r"has kept the features.*VLFIX=1 trl vllm-serve"):
        two_steps(grid_server, trains_the_tower=True)
    with serving("qwen2_5_vl", tmp_path / "log", PATCHED_SERVER) as url:
        assert len(two_steps(url, trains_the_tower=True)) == 2


@needs(trl=">=1.11,<1.21")  # earlier servers have no such endpoint, and later trainers call it themselves
def test_a_server_that_keeps_its_features_stops_a_run_whose_tower_trains(patched, grid_server, monkeypatch):
    """The probe of vllm-stale-features shows what those features do. Here the request goes astray."""
    post = requests.Session.post
    monkeypatch.setattr(
        requests.Session, "post", lambda own, url, **more: post(own, url.replace("reset_encoder", "no"), **more)
    )
    assert len(two_steps(grid_server, trains_the_tower=False)) == 2
    with pytest.raises(ValueError, match="answered 404"):
        two_steps(grid_server, trains_the_tower=True)


def test_tiles(patched, tmp_path):
    with serving("idefics3", tmp_path / "log") as url:
        if HAS_TRLS_OWN_SERVER:
            assert gap(trainer_at(url, "idefics3")) < 1e-4
        else:
            with pytest.raises(ValueError, match="colocate"):
                sampling_gaps(trainer_at(url, "idefics3"))
