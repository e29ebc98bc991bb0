import pytest

from codescout_jax.chat import reasoning


@pytest.mark.parametrize(
    ("reply", "began_inside", "parts"),
    [
        ("Yes.", False, (None, "Yes.")),
        ("\n<think>\nWhy?\n</think>\n\nYes.", False, ("Why?", "Yes.")),
        ("Why?\n</think>\n\nYes.", True, ("Why?", "Yes.")),
        ("<think>\nCut off", False, ("Cut off", "")),
        ("Cut off", True, ("Cut off", "")),
        ("It prints </think>.", False, (None, "It prints </think>.")),
        ("<think>Why?</think>It prints </think>.", False, ("Why?", "It prints </think>.")),
    ],
)
def test_a_reply_splits_into_reasoning_and_answer(reply, began_inside, parts):
    assert reasoning.split_reasoning(reply, began_inside) == parts


@pytest.mark.parametrize(
    ("ending", "inside", "after"),
    [("", False, False), ("<think>\n", True, False), ("<think>\n\n</think>\n\n", False, True)],
)
def test_a_prompt_may_open_the_think_block_or_close_it(ending, inside, after):
    prompt = f"<|im_start|>assistant\n{ending}"
    assert reasoning.ends_inside_thinking(prompt) == inside
    assert reasoning.ends_after_thinking(prompt) == after


@pytest.mark.parametrize(
    ("reply", "rest"),
    [
        ("Yes.", "Yes."),
        ("Why?</think>Yes.", "Yes."),
        ("<think>a</think><think>b</think>Yes.", "Yes."),
        ("<think>It strips </think> in a.py, so</think>Yes.", "Yes."),
        ("<think>a</think><think>Cut off", ""),
    ],
)
def test_no_reasoning_leaks(reply, rest):
    assert reasoning.without_reasoning(reply) == rest
