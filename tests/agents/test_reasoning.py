import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capkit.agents.answers import strip_reasoning

DELIMITERS = [
    *((f"<{name}>", f"</{name}>") for name in ("think", "THINK", "thinking", "thought", "reasoning", "seed:think")),
    ('<think type="deep">', "</think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("analysis", "assistantfinal"),
    ("Thinking...\n", "\n...done thinking.\n"),
]


@pytest.mark.parametrize(("opening", "closing"), DELIMITERS)
def test_strip_reasoning_closed_unclosed_or_unopened_block_is_removed(opening, closing):
    assert strip_reasoning(f"{opening}It may be 8443.{closing}I cannot say.") == "I cannot say."
    assert strip_reasoning(f"It may be 8443.{closing}\n\nI cannot say.") == "I cannot say."
    assert strip_reasoning(f"{opening}It may be 8443.") == ""


@pytest.mark.parametrize(
    "text",
    [
        "\n <think>8443</think><think>8443</think> No.",
        "No. <think> maybe 8443",
        "No.\n<think>\n8443\n</think>",
        "<think>8443 <think>8443</think> 8443</think>No.",
        "<think>Say `</think>` after 8443.\n</think>\nNo.",
        "<think>```\n8443</think>No.",
        "Maybe 8443 </think> No.",
        "Maybe 8443, <think> or not </think> hm </think>No.",
        "```python\nport = 8443\n</think>\nNo.",
        "It may be `8443`.\r\n</think>\r\nNo.",
    ],
)
def test_strip_reasoning_irregular_layout_leaves_only_answer(text):
    assert strip_reasoning(text) == "No."


@pytest.mark.parametrize(
    "answer",
    [
        "Remove `<think>` and `</think>` first.",
        "The model puts it between <think> and </think> tags.",
        "Strip <think>...</think> blocks.",
        'Split on "</think>".',
        "```xml\n<think>8443</think>\n```",
        "~~~\n</think>\n~~~\nThat is the tag.",
        '{"reason": "It prints <think>8443</think>No", "verdict": "fail"}',
        "Analysis shows that <thinker> is 8443.",
    ],
)
def test_strip_reasoning_delimiter_in_code_json_or_prose_is_kept(answer):
    assert strip_reasoning(answer) == answer
    assert strip_reasoning(f"<think>Hm.</think>\n{answer}") == answer


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["<think>", "</think>", "```", "`", "\n", " ", "a", '"', "."])).map("".join))
def test_strip_reasoning_leading_block_never_reaches_answer(suffix):
    answer = strip_reasoning(f"<think>8443</think>{suffix}")
    assert "8443" not in answer
    assert strip_reasoning(answer) == answer
