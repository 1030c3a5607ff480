"""Under dropout a group's rows share their prompt's masks. The gradient keeps its mean, and a replay its masks."""

import pytest

pytest.importorskip("trl")

import torch
import transformers
from stacks import affected, slow_before_5

import vlfix
from vlfix._lab.case import relative_gap
from vlfix._lab.steps.written import WrittenStep, dataset

pytestmark = pytest.mark.skipif(not affected("shared-prompt"), reason="the speed-ups need TRL 0.20")
SIZES = {"num_generations": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
RATE, SEEDS = 0.3, 48


class Step:
    """One optimizer step on fixed completions, which can be taken again with other masks."""

    def __init__(self, speedups, **settings):
        vlfix.undo()
        vlfix.apply(strict=True, speedups=speedups)
        self.written = WrittenStep("llava", dataset((1, 1)), adapters="all", loss_type="dr_grpo", **SIZES | settings)
        self.trainer = self.written.trainer
        for layer in [part for part in self.trainer.model.modules() if "lora_dropout" in part._modules]:
            layer.lora_dropout["default"] = torch.nn.Dropout(RATE)

    def gradients(self, seeds):
        """With `num_iterations`, every step trains on the first one's rollout. The learning rate is 0."""

        class Seeding(transformers.TrainerCallback):
            def on_step_begin(self, _, state, *__, **___):
                torch.manual_seed(seeds[state.global_step])

        self.trainer.add_callback(Seeding())
        return torch.stack(self.written.run().gradients)


def draws(speedups, first_seed, planted=lambda _: None):
    step = Step(speedups, max_steps=SEEDS, num_iterations=SEEDS)
    score = step.trainer._generate_and_score_completions
    # Without old log-probs every ratio is 1, so the two sides differ in nothing but their masks.
    step.trainer._generate_and_score_completions = lambda rows: {
        name: value for name, value in score(rows).items() if name != "old_per_token_logps"
    }
    planted(step.trainer)
    return step.gradients(range(first_seed, first_seed + SEEDS))


def standard_errors_apart(ours, plain):
    """The distance between the means, over the one that their standard errors predict. Without bias it is near 1."""
    return float((ours.mean(0) - plain.mean(0)).norm() / ((ours.var(0) + plain.var(0)).sum() / SEEDS).sqrt())


def one_mask_for_every_seed(trainer):
    """The bias of a prompt's masks that are drawn once, and not for each step."""

    def same_again(layer, inputs, output):
        from vlfix._seams import sharing

        if (scope := sharing.current()) and scope.has_distinct_prompts:
            kept = torch.rand(output.shape, generator=torch.Generator().manual_seed(0)) > RATE
            return inputs[0] * kept / (1 - RATE)

    for layer in [part for part in trainer.model.modules() if isinstance(part, torch.nn.Dropout) and part.p]:
        layer.register_forward_hook(same_again)


@slow_before_5
def test_the_mean_over_seeds_is_the_plain_runs_and_a_planted_bias_shows():
    plain, ours = draws(False, 0), draws(True, 1000)
    assert vlfix.status()["shared-prompt"].acted and relative_gap(ours[1], ours[0]) > 0.1
    found = standard_errors_apart(ours, plain), standard_errors_apart(draws(True, 1000, one_mask_for_every_seed), plain)
    assert found[0] < 1.5 < found[1]


@slow_before_5
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_replay_draws_the_same_masks(is_reentrant):
    """Without reentrant checkpoints, a prompt's replay comes several micro-batches after its forward pass."""
    kind = {"gradient_checkpointing_kwargs": {"use_reentrant": is_reentrant}}
    sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1} if is_reentrant else {}
    checkpointed = Step(True, gradient_checkpointing=True, **kind, **sizes).gradients([0])
    plain = Step(True, gradient_checkpointing=False, **sizes)
    if is_reentrant:  # one pass then takes the prompts and the completions, as it does with shards
        plain.trainer.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
    assert relative_gap(checkpointed, plain.gradients([0])) < 1e-5 and vlfix.status()["shared-prompt"].acted
