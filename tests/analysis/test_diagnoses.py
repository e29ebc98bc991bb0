import numpy as np
import pytest

from codescout_jax.analysis import diagnose
from codescout_jax.analysis.falls import too_short
from codescout_jax.analysis.trends import checkpoints_to_keep
from codescout_jax.config.load import recipes
from tests.analysis.helpers import healthy_lines, in_memory, noisy, rising

HEALTHY = healthy_lines(noisy(rising(120), 0))
NO_DROPS = {"tokens/dropped/no_advantage": 0, "tokens/dropped/turn_limit": 0}


def codes(run):
    return [finding.code for finding in diagnose(run)]


def with_fault(fault, steps=range(101, 121)):
    return in_memory([line | fault if line["step"] in steps else line for line in HEALTHY])


@pytest.mark.parametrize("seed", range(4))
def test_nothing_is_found_at_any_point_of_a_healthy_run(seed):
    lines = healthy_lines(noisy(rising(300), seed), seed)
    for step in (0, 1, 2, 3, 5, 10, 50, 100, 300):
        assert codes(in_memory(lines[:step])) == []


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ({"reward/mean": 0.1}, "collapse", "to 0.1"),
        (
            {"tools/not_found": 4.5},
            "tool_failures",
            "75% of tool calls named a command that was not found",
        ),
        ({"tools/timeout": 3.0}, "tool_failures", "sandbox.timeout_seconds"),
        (
            NO_DROPS | {"tokens/trained": 6400},
            "untrained_turns",
            "from step 101, 75.0% of the sampled tokens",
        ),
        (
            NO_DROPS | {"tokens/trained": 12800, "tokens/dropped/stale": 12800},
            "untrained_turns",
            "max_staleness",
        ),
        (
            NO_DROPS | {"tokens/trained": 6400, "tokens/dropped/turn_limit": 19200},
            "untrained_turns",
            "max_turns",
        ),
        ({"groups/no_advantage": 7}, "no_advantage", "140 of 160 groups"),
        ({"policy/logprob_gap": 0.2}, "logprob_gap", "up to 0.20"),
        ({"answer/wrong_paths": 40 / 64}, "wrong_paths", "400 of 500 answers"),
    ],
)
def test_each_fault_gives_its_own_finding_and_no_other(fault, code, words):
    (finding,) = diagnose(with_fault(fault))
    assert finding.code == code
    assert words in finding.message


def test_groups_that_were_replaced_on_purpose_are_no_fault():
    refilled = NO_DROPS | {"tokens/trained": 6400, "tokens/dropped/refilled": 19200}
    assert codes(with_fault(refilled)) == []


def test_a_broken_machine_is_remembered_but_early_clumsiness_is_not():
    assert codes(with_fault({"tools/not_found": 4.5}, range(20, 30))) == ["tool_failures"]
    assert codes(with_fault({"answer/wrong_paths": 0.7, "groups/no_advantage": 8}, range(30))) == []


def test_one_odd_gap_is_passed_over_unless_it_stopped_the_run():
    assert codes(with_fault({"policy/logprob_gap": 0.2}, [60])) == []
    assert codes(with_fault({"policy/logprob_gap": 2.0}, [120])) == ["logprob_gap"]


def test_flat_reward_is_for_runs_that_should_have_risen():
    flat = healthy_lines(noisy(np.full(150, 0.9), 0))
    assert codes(in_memory(flat)) == ["flat_reward"]
    assert "frozen" in diagnose(in_memory(flat, ["optimizer.lr=0"]))[0].cure
    assert codes(in_memory(flat, ["env={kind: external, frozen: true}", "rewards=[]"])) == []
    assert codes(in_memory(healthy_lines(noisy(np.full(150, 2.8), 0)))) == []
    assert codes(in_memory(healthy_lines(noisy(rising(300, 0.5, 2.0, pace=5), 0)))) == []


def test_a_collapse_never_names_a_checkpoint_from_after_the_fall():
    lines = healthy_lines([2.0] * 45 + [0.1] * 35)
    (finding,) = diagnose(in_memory(lines, checkpoints=[30, 40, 50, 80]))
    assert (finding.step, finding.checkpoint) == (45, 40)
    (finding,) = diagnose(in_memory(lines, checkpoints=[50, 80]))
    assert finding.checkpoint is None
    assert "No checkpoint" in finding.cure


def test_sft_rows_that_are_mostly_cut_off():
    counts = {
        "rows/count": 96,
        "tokens/sampled": 1000,
        "tokens/trained": 400,
        "tokens/dropped/length_limit": 600,
    }
    (finding,) = diagnose(in_memory([{"stage": "sft", "step": 1, **counts}]))
    assert "sft.max_tokens" in finding.cure


def turn_reward(fewest, most):
    args = f"{{minimal_turns: {fewest}, maximal_turns: {most}}}"
    return f"rewards=[{{fn: multiturn_reward, args: {args}}}]"


@pytest.mark.parametrize(
    ("overrides", "harmful"),
    [
        (["rollout.max_turns=4"], False),
        (["rollout.max_turns=15", turn_reward(4, 4)], False),
        (["rollout.max_turns=2", "env.prompts=brief"], False),
        (["rollout.max_turns=3"], True),
        (["validation.max_turns=3"], True),
        (["env.prompt_turns=6", turn_reward(4, 4)], True),
        (["env.prompts=brief", turn_reward(7, 9)], True),
    ],
)
def test_turn_budgets_disagree_only_if_obeying_the_prompt_is_punished(overrides, harmful):
    assert codes(in_memory([], overrides)) == ["turn_budget"] * harmful


@pytest.mark.parametrize("recipe", recipes())
def test_no_shipped_recipe_has_a_finding(recipe):
    assert codes(in_memory([], recipe=recipe)) == []


@pytest.mark.parametrize(
    ("rewards", "code"),
    [
        ([2.3] * 3 + [0.2] * 60, "collapse"),
        ([2.3] + [0.0] * 5, "collapse"),
        ([2.2] * 3 + [1.55] * 97, "decline"),
        ([2.0] * 40 + [0.1] * 4 + [2.0] * 30, "recovered_collapse"),
        (np.linspace(2.2, 1.55, 100), "decline"),
        ([2.0] * 30 + [0.2] * 12 + [2.0] * 30, "recovered_collapse"),
    ],
)
def test_a_fall_is_never_called_flat(rewards, code):
    (finding,) = diagnose(in_memory(healthy_lines(rewards), checkpoints=[0, 50]))
    assert finding.code == code and "raise" not in finding.cure.lower()


def note_on(run):
    return too_short(run, diagnose(run))


def test_a_short_run_is_not_called_healthy():
    for rewards in (
        [2.5, 1.7, 0.9, 0.5],
        [*np.linspace(0.5, 2.2, 21), *[0.4] * 4],
        [2.0] * 60 + [0.1] * 4,
    ):
        run = in_memory(healthy_lines(rewards))
        note = note_on(run)
        assert "too short to judge" in note and f"to {rewards[-1]}" in note
        assert codes(run) == []
    assert note_on(in_memory(HEALTHY)) is None
    fallen = healthy_lines([2.3] + [0.0] * 5)
    assert note_on(in_memory(fallen)) is None  # It is a collapse.
    # A control gets no finding for its fall, and so must not be shown as healthy.
    control = in_memory(fallen, ["env.frozen=true"], recipe="external_smoke")
    assert "too short to judge" in note_on(control)


@pytest.mark.parametrize(
    ("fault", "sign", "cure"),
    [
        ({"train/grad_norm": 90.0, "endings/no_tool_call": 0.9}, "from about 1 to 90", "clip_norm"),
        ({"tokens/dropped/nonfinite_gradient": 5}, "not finite at step 41", "clip_norm"),
        ({"endings/context_limit": 0.8}, "context limit rose from 0% to 80%", "rollout.context"),
        ({"endings/no_tool_call": 0.7}, "without a tool call", "format of its calls"),
        ({"tools/not_found": 3.0, "endings/turn_limit": 0.9}, "was not found", "installed"),
        ({}, "show no cause", "lower optimizer.lr"),
    ],
)
def test_a_collapse_names_its_cause(fault, sign, cure):
    lines = healthy_lines([2.0] * 40 + [0.2] * 12)
    lines = [
        line | {"train/grad_norm": 1.0} | (fault if line["step"] > 40 else {}) for line in lines
    ]
    finding = diagnose(in_memory(lines))[0]
    assert finding.code == "collapse" and sign in finding.evidence and cure in finding.cure
    assert ("exploded" in finding.evidence) == (cure == "clip_norm")


def test_a_cause_that_came_early_or_has_passed_is_still_named():
    lines = healthy_lines([2.3] * 3 + [0.2] * 60)
    lines = [line | {"train/grad_norm": 500.0 if line["step"] > 1 else 1.0} for line in lines]
    assert "from about 1 to 500" in diagnose(in_memory(lines))[0].evidence
    lines = healthy_lines([2.3] * 30 + [0.2] * 60)
    lines = [line | {"endings/context_limit": 0.8 * (30 < line["step"] < 60)} for line in lines]
    assert "context limit rose from 0% to 80%" in diagnose(in_memory(lines))[0].evidence


def test_the_start_of_rl_is_kept_and_named_when_the_first_update_ruins_it():
    lines = [line | {"step": line["step"] + 8} for line in healthy_lines([2.3] + [0.0] * 9)]
    for count in (2, 4, 10):
        assert 8 in checkpoints_to_keep(in_memory(lines[:count]).curve(), [8, 9 + count], lag=4)
    assert diagnose(in_memory(lines, checkpoints=[8, 10, 18]))[0].checkpoint == 8


def test_a_step_that_dropped_nothing_is_a_zero():
    lines = healthy_lines([1.0] * 3)
    lines[1]["tokens/dropped/stale"] = 7
    assert in_memory(lines).curve("tokens/dropped/stale").tolist() == [0, 7, 0]
    assert in_memory(lines).curve("tokens/dropped/helper").empty
