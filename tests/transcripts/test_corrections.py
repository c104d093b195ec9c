"""Classification of prompts as corrections."""

import json
from pathlib import Path

import pytest

from capkit.transcripts.corrections import is_correction, states_rule

CJK_PROMPTS = json.loads((Path(__file__).parent / "cases" / "cjk-prompts.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "prompt",
    [
        *CJK_PROMPTS["control corrections"],
        *CJK_PROMPTS["corrections"],
        "别改测试文件",
        "你又忘了运行测试",
        "还是不行，同样的错误",
        "npm ではなく pnpm を使って",
        "違うよ、こっちのファイル",
        "まだ直っていません",
        "테스트는 지우지 마세요",
        "npm 말고 pnpm 써",
        "원래대로 되돌려 줘",
        "The save button doesn't work. Can you take a look?",
        "that broke the build, can you fix it?",
        "this layout is awful",
        "I reverted your change, it belongs in the server",
        "Why did you delete the fixtures?",
        "We don't use mocks here.",
    ],
)
def test_is_correction_accepts_correction(prompt):
    assert is_correction(prompt)


@pytest.mark.parametrize(
    "prompt",
    [
        *CJK_PROMPTS["harmless"],
        "不要紧，继续吧",
        "特别用心，谢谢",
        "实现撤销功能",
        "我说错了，是另一个目录",
        "気にしないで、続けて",
        "A と B の違いを説明して",
        "コミットも忘れないでね",
        "걱정하지 마세요",
        "이미지 마지막에 로고를 넣어 줘",
        "로그인뿐만 아니라 회원가입도 추가해 줘",
        "So the offsets will still be correct after one pass?",
        "Can we find the types that we don't support?",
        "But why not keep it here instead?",
        "$ make deploy\n[deploy] you should not run this as root\n    it still fails on retry",
    ],
)
def test_is_correction_rejects_other_prompt(prompt):
    assert not is_correction(prompt)


@pytest.mark.parametrize("prompt", ["No, not for now.", "いいえ、大丈夫です", "아니요, 괜찮아요"])
def test_is_correction_after_question_ignores_negative_answer(prompt):
    assert is_correction(prompt)
    assert not is_correction(prompt, after_question=True)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("No, use pnpm, not npm.", True),
        ("Never edit the generated client.", True),
        ("テストは消さないで", True),
        ("It still doesn't work.", False),
        ("Revert that.", False),
    ],
)
def test_states_rule_separates_rules_from_defects(prompt, expected):
    assert states_rule(prompt) is expected
