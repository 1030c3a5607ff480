"""A seeded sample of whole runs, the fewest settings of each fault that they have found, and the judge's own proof."""

import itertools

import pytest
from stacks import has, needs

import vlfix
from matrix.runs import drawing, judge, many, training
from matrix.runs.settings import VALUES, Run, obstacle
from matrix.runs.shrinking import shrunk
from vlfix._lab.verdicts import CRASH, HANG, HARMED, REFUSED, RIGHT, STOPPED, WRONG

many.warm_up()
IS_NEWEST = has(trl=">=1.21")
DRAWN = list(itertools.islice(drawing.draw(seed=0), 60))
IN_CI = 10 if IS_NEWEST else 6
FOUND = [
    "ranks=fsdp2 trainer=Distillation",
    "family=llava ranks=ddp adapter=all data=text_rank checkpointing=reentrant steps=2 verify=yes",
    "ranks=zero3 trainer=SFT data=video checkpointing=reentrant",
    "family=mistral3 ranks=fsdp1 trainer=RLOO adapter=text precision=bf16",
    "family=internvl ranks=fsdp2 data=video subclass=own_scoring",
    "family=qwen3_vl ranks=zero3 data=text_rank speedups=yes verify=yes",
    "rewards=tied tools=image speedups=yes",
    "trainer=RLOO adapter=text data=text_row steps=2 rewards=tied speedups=yes",
    "family=gemma4 trainer=RLOO adapter=text data=text_row steps=2 rewards=tied speedups=yes",
    "reward_edits=draws verify=yes",
    "trainer=SFT subclass=own_loss",
    "trainer=Distillation ranks=device_map subclass=own_loss",
    "family=qwen3_vl_moe trainer=KTO ranks=zero3 loading=name data=text_rank micro=all balancing=0.5 subclass=own_loss",
    "family=llava ranks=fsdp2 steps=resumed saves=shards",
    "ranks=fsdp1 data=text tools=image",
    "family=llava_onevision ranks=zero3 adapter=text gathers=no steps=2",
    "trainer=Distillation ranks=zero3 data=text gathers=no",
    "ranks=zero3 data=text gathers=no iterations=2",
    "family=gemma3 trainer=SFT ranks=zero3 micro=1 checkpointing=plain steps=2 multiple=16",
    "trainer=KTO ranks=fsdp2 data=text steps=resumed",
    "subclass=second_model speedups=yes checkpointing=plain verify=yes",
    "source=openai record=names data=text_row",
    "trainer=SFT ranks=zero3 data=text_rank subclass=blind",
]
FOUND_ON_OLDER_STACKS = [
    "family=mistral3 ranks=fsdp1",
    "family=smolvlm data=several",
    "family=internvl ranks=fsdp1 tower=frozen",
    "ranks=fsdp1 data=video micro=all",
    "family=llava_onevision ranks=zero3 adapter=all",
    "family=mistral3 trainer=DPO ranks=zero2 adapter=text precision=bf16 evaluates=yes",
    "family=smolvlm ranks=fsdp2 data=several subclass=own_scoring",
    "trainer=DPO ranks=fsdp1 precision=autocast verify=yes",
    "family=gemma3 trainer=SFT source=both subclass=holds_train",
    "family=llava ranks=fsdp1 adapter=text steps=resumed",
    "family=mistral3 trainer=RLOO ranks=fsdp2 adapter=all data=text_rank precision=bf16",
]


def named(text):
    return Run(**dict(word.split("=") for word in text.split()))


def verdict_on(run, judging=judge.judge):
    ((_, verdict),) = many.verdicts([run], 1, judging)
    return verdict


def cases():
    yield from ((run, place < IN_CI) for place, run in enumerate(DRAWN))
    yield from ((named(text), IS_NEWEST) for text in FOUND)
    yield from ((named(text), not IS_NEWEST) for text in FOUND_ON_OLDER_STACKS)


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(run, id=str(run), marks=() if is_in_ci else pytest.mark.slow)
        for run, is_in_ci in cases()
        if not obstacle(vars(run))
    ],
)
def test_a_run_is_right_or_refused_with_its_cause(run):
    if (verdict := verdict_on(run)).kind not in judge.PASSES:
        pytest.fail(many.report(run, verdict), pytrace=False)


# Each lies next to a fault of sharded runs, and is right on stock.
NEARBY = [
    ("ranks=fsdp2 head=tied", True),
    ("ranks=zero2 adapter=text data=text_rank trainer=DPO", True),
    ("ranks=fsdp1 adapter=text steps=2", True),
    ("ranks=ddp steps=2 evaluates=yes", False),
    ("ranks=zero2 micro=all", False),
    ("ranks=zero3 family=llava gathers=no loading=name checkpointing=plain", False),
]


def nearby(text, is_in_ci):
    marks = [] if is_in_ci == IS_NEWEST else [pytest.mark.slow]
    marks += [needs(trl=">=0.29")] if "DPO" in text else []  # before that, stock crashes on a row without an image
    return pytest.param(text, marks=marks)


@pytest.mark.parametrize("text", [nearby(*each) for each in NEARBY])
def test_a_sharded_run_that_is_right_on_stock_keeps_its_bits(text):
    verdict = verdict_on(named(text))
    assert (verdict.kind, verdict.stock) == (RIGHT, RIGHT), verdict


@needs(trl=">=1.21")
@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("release=hidden", RIGHT),
        ("release=hidden family=gemma3 trainer=RLOO", RIGHT),
        ("release=renamed family=smolvlm adapter=all beta=0.1", RIGHT),
        ("release=renamed source=openai", REFUSED),
        ("release=renamed trainer=SFT micro=all", RIGHT),
        ("release=renamed trainer=SFT", REFUSED),
    ],
)
def test_a_release_that_vlfix_has_never_seen(text, kind):
    verdict = verdict_on(named(text))
    assert (verdict.kind, verdict.stock) == (kind, RIGHT if kind == RIGHT else WRONG), verdict


def test_the_sample_has_one_rank_and_two():
    assert {run.rank_count for run in DRAWN[:IN_CI]} == {1, 2}


def test_five_hundred_runs_cover_every_pair_and_triple():
    runs = list(drawing.cover(seed=1))
    assert len(runs) <= 500 and not any(obstacle(vars(run)) for run in runs)
    for names in [("ranks", "verify"), ("family", "ranks", "adapter"), ("head", "checkpointing")]:
        found = {tuple(getattr(run, name) for name in names) for run in runs}
        every = itertools.product(*(VALUES[name] for name in names))
        assert found == {values for values in every if not obstacle(dict(zip(names, values, strict=True)))}
    assert drawing.uncovered(runs) == set() != drawing.uncovered(runs[:-1])
    assert runs[:5] == list(itertools.islice(drawing.draw(seed=1), 5)) != DRAWN[:5]


def test_a_failure_is_shrunk_to_its_fewest_settings():
    def fails(run):
        return run.ranks == "fsdp2" and run.steps == "resumed" and run.saves == "shards"

    run = named("family=llava trainer=DPO ranks=fsdp2 head=tied steps=resumed saves=shards side=right verify=yes")
    assert str(shrunk(run, fails)) == "ranks=fsdp2 steps=resumed saves=shards"


@needs(trl=">=1.21")
def test_stocks_fault_is_printed_as_a_command():
    run = named("ranks=fsdp2 side=right")
    text = many.report(run, verdict_on(run, judge.on_stock), judge.on_stock)
    assert text.startswith(WRONG) and "lm_head" in text and text.endswith('make runs ARGS="--stock ranks=fsdp2"')


def test_a_hang_is_seen():
    assert verdict_on(named("ranks=ddp data=text_rank"), judge.on_stock).kind in (HANG, CRASH)


def _scaled(trainer, factor):
    trainer.model.get_output_embeddings().weight.register_hook(lambda gradient: gradient * factor)


def _with_a_noisy_rollout(trainer):
    trainer.model.get_output_embeddings().register_forward_hook(
        lambda _, __, output: output if output.requires_grad or output.shape[1] > 1 else output * 1.01
    )


def _stop(_):
    raise ValueError("vlfix: any words")


PLANTED = {
    "a gradient that is 1% off": (lambda trainer: _scaled(trainer, 1.01), WRONG),
    "a NaN": (lambda trainer: _scaled(trainer, float("nan")), WRONG),
    "other bits": (lambda trainer: _scaled(trainer, 1 + 1e-5), HARMED),
    "another policy in the rollout": (_with_a_noisy_rollout, WRONG),
    "a stop": (_stop, STOPPED),
}


@needs(trl=">=1.21")
@pytest.mark.parametrize("fault", PLANTED)
def test_the_judge_fails_on_a_planted_fault(fault, monkeypatch):
    (plant, kind), build = PLANTED[fault], training._trainer

    def with_the_fault(*arguments):
        trainer = build(*arguments)
        if vlfix.status()["rotary-precision"].state == "applied":
            plant(trainer)
        return trainer

    monkeypatch.setattr(training, "_trainer", with_the_fault)
    assert verdict_on(Run()).kind == kind
