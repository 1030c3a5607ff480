"""Runs one program in two fresh processes, stock and patched, and notes all that a user could see of each step."""

import contextlib
import hashlib
import io
import multiprocessing
import random
import re
import signal
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy
import torch

import vlfix


class Hang(BaseException):
    pass


@dataclass(frozen=True)
class Seen:
    value: object
    error: str | None
    warnings: tuple[str, ...]
    next_random_numbers: tuple[float, ...]


def bits(value):
    if torch.is_tensor(value):
        raw = value.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return f"{value.dtype}{list(value.shape)} grad={value.requires_grad} {hashlib.sha256(raw).hexdigest()[:12]}"
    if isinstance(value, Mapping):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [bits(item) for item in value]
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _text(problem):
    return f"{type(problem).__name__}: " + re.sub(r"0x[0-9a-f]+|/tmp\S+", "", str(problem))[:300]


def _hang(*_):
    raise Hang


def see(step, seconds=120):
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    value = error = None
    signal.signal(signal.SIGALRM, _hang)
    signal.alarm(seconds)
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # these come when the garbage collector chooses
        try:
            value = bits(step())
        except (Exception, Hang) as problem:
            error = _text(problem)
        finally:
            signal.alarm(0)
    drawn = (random.random(), numpy.random.random(), torch.rand(()).item())
    return Seen(value, error, tuple(sorted({_text(each.message) for each in caught})), drawn)


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def stock_and_patched(program):
    def patched():
        vlfix.apply(strict=True)
        return program()

    return in_a_fork(program), in_a_fork(patched)


def assert_unharmed(step, *arguments, raises=None, seconds=120):
    """Stock must get through the step, or raise the error that is named: a broken program proves nothing."""
    stock, patched = stock_and_patched(lambda: see(lambda: step(*arguments), seconds))
    assert (stock.error and stock.error.partition(":")[0]) == raises, stock.error
    assert patched.error == stock.error
    assert patched == stock
    return stock.value
