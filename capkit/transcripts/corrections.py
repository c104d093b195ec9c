"""Extract the user-typed text of a message, and classify prompts as corrections."""

import re
from typing import NamedTuple

_INJECTED_PART = re.compile(
    r"<(system-reminder|ide_\w+|environment_context|user_instructions|INSTRUCTIONS|turn_aborted|session_context)>"
    r".*?(?:</\1>|\Z)|--- Content from referenced files ---.*",
    re.DOTALL,
)
_INJECTED_MESSAGE = re.compile(
    r"<(?:\w+[-_][\w-]+|skill)[ >]|# AGENTS\.md instructions|Implement the following plan:|Caveat: The messages below"
    r"|This session is being continued|Base directory for this skill:|\w+ hook (?:feedback|blocking error)"
    r"|Another language model started|Previous response had parsing errors|New Terminal Output:|Current terminal state:"
)
# Code blocks, quotations, and lines of logs, stack traces or terminal output.
_PASTED_TEXT = re.compile(
    r"```.*?(?:```|\Z)|\"[^\"\n]{12,}\"|^(?:\s*[>❯➜$#\[{]|===|---|\*\*|[ \t]{3}|\S+\.\w+:\d)[^\n]*",
    re.DOTALL | re.MULTILINE,
)
_SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n+")
# The clause that makes a sentence a question. Text before it, as in "that broke, can you fix it?", is a statement.
_QUESTION_CLAUSE = re.compile(
    r"(?:^|[,;:] | [-—–] )(?:(?:and|but|so|also) )?(?:(?:can|could|would|should) (?:you|we|i)\b(?! not\b)"
    r"|(?:what|why|how|where|which|is|are|does|do(?! not)|did|any)\b(?=.*\?$)).*"
    r"|^[^,，、]*(?:[?？]|[吗嗎]。?|ますか。?)$|^.*, (?:right|no|or)\?$"
)
_MAX_PROMPT_LENGTH = 400
# Cues of weight 1 are common words, so they count only within this many characters of the start.
_WEAK_CUE_RANGE = 100
_MIN_CORRECTION_SCORE = 2

_CLAUSE_START = r"(?:^|[.!?;:,\n] ?|\s[-—–]+ |\b(?:but|and|so|also|please|pls|just|ok|okay|oh|hmm+|ugh) )"
_PAST_VERB = (
    r"(?:\w+ed|ran|wrote|put|made|left|took|kept|broke|did|went|got|sent|built|set|hid|threw|lost|misread|forgot"
    r"|rewrote|overwrote|undid|misunderstood|said|told)"
)


class _Cue(NamedTuple):
    weight: int
    pattern: re.Pattern[str]
    # If False, the pattern is matched against the statements only.
    includes_questions: bool


def _compile_cue(weight: int, *alternatives: str, includes_questions: bool = False) -> _Cue:
    return _Cue(weight, re.compile("|".join(alternatives)), includes_questions)


# A prohibition, a convention or a replacement: a statement that also applies to later tasks.
_RULE_CUE = _compile_cue(
    2,
    rf"{_CLAUSE_START}(?:don't|do not|never) (?!worry|forget|bother|mind|hesitate|know|think|care|need|have|see|seen"
    r"|remember|understand|heard|knew|thought|get)\w+",
    r"\bwe (?:don't|do not|never|no longer|always|only) (?!need|have|know|want|get|see)\w+",
    r"\b(?:should(?:n't| not| never)|must(?:n't| not| never)|not supposed to|not allowed to) "
    r"(?:have|be (?:\w+ing|there|here|in|edited|committed|touched|changed|used)|use|edit|touch|commit|change|go)\b",
    r"\b(?:use|run|call|put|write|go|goes|belongs?|lives?|is|be|it's|are|uses) [^.!?\n]{1,60}"
    r"[,(—–-] ?(?:and )?not (?!sure|yet|now|just|only)",
    rf"{_CLAUSE_START}always\b|\b(?:from now on|next time)\b|\bstop \w+ing\b|\bbefore you \w+",
    r"\bbelongs? (?:in|under|with)\b|\bleave (?:\S+ ){1,5}alone\b|\bwe use\b",
    r"^(?:we(?:'re| are) (?:on|using)|this (?:repo|project|codebase) uses|our \w+ (?:is|are|uses?))\b",
    # Chinese. The lookarounds exclude other words with the same characters, such as 要不要, 分别 and 别担心.
    r"(?<![要需])不要(?![紧緊忘]|[担擔]心|客[气氣])|(?<![分区區特个個类類识識级級性差辨])[别別][再改用动動删刪加碰写寫把]",
    r"不[应應][该該]|而不是|[这這][里裡裏](?:要|[应應][该該])用|我[们們]不?用",
    # Japanese, except "not only", "do not worry" and "do not forget".
    r"(?<!だけ)(?<!のみ)(?<!ばかり)(?:では|じゃ)なく(?!ても)",
    r"(?<!気にし)(?<!心配し)(?<!遠慮し)(?<!忘れ)ないで(?!す|しょ)",
    # Korean, with the same exceptions.
    r"(?<!걱정하)(?<!잊)(?<!신경 쓰)지 ?(?:마(?:세요|라|요|십시오)?\b|말[고아라])|(?<!걱정)(?<!지) 말고|[이가] 아니라",
)
_CUES = (
    _RULE_CUE,
    # A rejection.
    _compile_cue(
        2,
        r"^(?:oh |hmm+,? |ah,? )?(?:no+|nope|nah|wrong|incorrect|not quite|not like that|not that|not there)"
        r"(?:\W*$|[,.!:;]| [-—–]| (?:i|we|you|that|this|it|the|use|don't|not|no|just|put|keep|run|with)\b)",
        r"^(?:stop|hold on|hang on|whoa|woah|ugh|argh)(?:\W*$|[,.!:;]| [-—–])|^stop (?:that|it)\b",
        r"\b(?:that|this|it|these|those)(?:'s| is| was| are| were|'re) (?:still |all |just |completely )?"
        r"(?:wrong|incorrect|backwards|overkill|unnecessary"
        r"|not (?:\w+ly )?(?:right|correct|true|it|what|how|where|the|our|needed|necessary|ok|allowed|going to))\b",
        r"\b(?:isn't|wasn't|aren't|not) (?:what|how|where) (?:i|we)\b|\b(?:the|a) wrong \w+|^wrong \w+",
        r"^(?:it|that) (?:wasn't|isn't) [^.!?]{1,50}\bit(?: was| is|'s)\b",
        r"^(?:nein|non|não|нет)[,.!]|\b(?:falsch|incorrecto|no uses|неправильно)\b",
        r"^(?:不是|不[对對]|不行|いや|いいえ|아니[요야오]?)(?:[，、。！,.! ]|$)",
        includes_questions=True,
    ),
    _compile_cue(
        2,
        r"(?<![对對])不[对對](?![称稱齐齊应應外等比接焦])|(?<![报報出不没沒])[错錯]了|(?<!是)不是[这這那让讓叫我]",
        r"(?:^|[、。 ]|それは?|全然)(?:違う|違います|ちがう)(?:[、。！!よ ]|$)",
        r"間違(?:って(?!も|たら|いたら)|いです|えて)",
        r"そう(?:じゃ|では)な|やめて|(?:ダメ|だめ)(?:です|だ|[、。！]|$)",
        r"틀렸|틀려|잘못(?:됐|했|되었)|[그이]게 아니|[그이]거 아니",
    ),
    # The user repeats an instruction, or describes what the agent did.
    _compile_cue(
        2,
        r"\bi(?:'ve| have)? (?:already |just |explicitly |only )?(?:told you|gave you|said|asked (?:you|for)|meant)\b",
        r"\bi (?:didn't|did not|never) (?:ask|say|want|tell|mean)|\bhow many times\b|\bwho (?:asked|told|said)",
        r"\bi was (?:asking|talking about|referring)|\bmy point (?:is|was)\b",
        r"\byou(?:'ve| have)? (?:just |also |still |completely )?(?:forgot|forgotten|missed|broke|broken|ignored"
        r"|skipped|misread|misunderstood|overwrote|didn't|did not|haven't|never|shouldn't|should not|should have"
        r"|should've|must not|can't just|keep \w+ing|(?:were|weren't) (?:supposed|meant|told))\b",
        r"\bwhy (?:did|didn't|are|aren't|would|do|have|were) you (?!think|choose|pick|recommend|prefer|suggest)",
        r"^(?:where did .* go\?|why is there\b|(?:should|is|was|did)n't\b)",
        r"我[说說](?:的是|[过過]|了)|我的意思是|你(?:又|忘|漏|[没沒]有?[按改加跑])|你[为為]什[么麼]|言った(?:よね|でしょ|はず)|했잖아",
        includes_questions=True,
    ),
    _compile_cue(
        2,
        rf"(?:{_CLAUSE_START}|\b(?:like|think|that|because|now|why) )you(?:'ve| have)? (?:just |also |only )?"
        rf"{_PAST_VERB}\b(?<!need)",
        rf"{_CLAUSE_START}you(?:'re| are) (?!doing (?:great|well|fine)|amazing)\w+ing\b",
        r"\byour (?:\w+ ){1,2}(?:is|are|was|has|does|doesn't|\w+s) (?!great|good|fine|right|correct)",
    ),
    # A request to undo.
    _compile_cue(
        2,
        rf"{_CLAUSE_START}(?:revert|undo|roll back) (?:that|this|it|those|these|your|what you"
        r"|the (?:last )?(?:\w+ )?(?:change|edit))",
        r"\b(?:put|change|set|move|switch|bring) (?:[\w.`-]+ ){1,3}back\b|\bas (?:it|they) (?:was|were)\b",
        r"\bi(?:'ve)? (?:reverted|undid|had to (?:revert|undo))\b|\bget rid of\b",
        r"改回|撤[销銷回](?:[刚剛这這你]|掉)|(?:元|もと)に戻して|되돌려|원래대로",
    ),
    # The result does not work.
    _compile_cue(
        2,
        r"\bstill (?:fail\w*|broken|wrong|not|no|do(?:es)?n't|does not|isn't|can't|crash\w*|error\w*|red|get\w*|see\w*"
        r"|happen\w*|say\w*|show\w*|hang\w*|there|the same)\b|\b(?:is|are|'s) still (?!fine|ok|good|running)",
        r"\b(?:didn't|did not|do(?:es)?n't|does not|isn't|not) (?:seem to |actually |really )?"
        r"(?:work|fix|help|compile|build|exist)",
        r"^(?:\w+, )?(?:that|this|it) (?:didn't|did not|doesn't|does not) \w+",
        r"\b(?:that|your \w+|it) (?:\w+ )?(?:broke|breaks|broken)\b|\bsame (?:error|problem|failure|issue)\b",
        r"\b(?:failing|fails?|broken|crash\w*|red) (?:now|again|after|since)\b",
        r"\bnow (?:\w+ ){0,3}(?:fail|broken|crash)",
        r"(?:[还還]是|仍然|依然)(?:不|[没沒]|[报報]|有[问問])",
        r"まだ.{0,12}(?:直って|動か|動いて)|(?:아직도|여전히) .{0,12}(?:안|에러|오류)",
    ),
    # Disapproval.
    _compile_cue(
        2,
        r"\b(?:bad idea|a hack|hacky|overkill|over-?engineer\w*|makes no sense|not (?:acceptable|ideal|a good idea))\b",
        r"\b(?:horrible|terrible|awful|sucks|lame|stupid|idiot|dumb|wtf|ffs|fuck\w*|nonsense|useless)\b",
        r"\b(?:i|we) (?:don't|do not) (?:want|like|need)\b|\blet's not\b|\b(?:far|way|much) too\b",
        rf"{_CLAUSE_START}(?:too \w+|remember to|i wanted|i expected|i don't think (?:you|that|this))\b",
    ),
    # Weak cues, of which a correction needs two. The first is a remark about the work, where a request has a verb.
    _compile_cue(
        1,
        r"^(?:(?:now|but|hm+|well),? )?(?:it|that|this|these|those|the|our|we|there)\b"
        r"(?!(?:'s| is| was| looks?)? (?:really |very )?(?:great|good|fine|perfect|helpful|nice|works))",
    ),
    _compile_cue(
        1,
        r"\b(?:worse|(?<!the )wrong|incorrect|invalid|broken|breaks|fails?|failing|crash\w*|hangs|throws|leaks?"
        r"|circular|stale|gone|off by|outdated|unsafe|insecure|slower|ugly|messy|confusing|misleading|inconsistent"
        r"|unreadable|regression|hard-?coded|ignores|hides|swallows|disappears?|anymore)\b",
    ),
    _compile_cue(
        1, r"^now (?:the|it|this|that|there|nothing|every\w+|all)\b|^(?:that|this|those) (?:was|were|is|are) .*!$"
    ),
    _compile_cue(
        1,
        r"^(?:it's|this is|we're|we are) [^,.!]+[,.;] (?!but|so|and)",
        r"\w (?:here|in this repo) (?:is|are|use|go)\b",
    ),
    _compile_cue(1, r"\binstead\b|\brather than\b"),
    _compile_cue(1, r"^(?:wait|actually|but|hmm+|um+|uh|hey|again|careful|sorry|remember|well)\b|\bactually\b"),
    _compile_cue(1, r"\byou're (?:still )?\w+ing\b|\byour (?:\w+ )?\w+"),
    _compile_cue(1, r"\b(?:this|our) (?:repo|repository|project|codebase|team|conventions?|style)\b|\bhere\b"),
    _compile_cue(1, r"\b(?:always|never|in (?:the )?future|every time|again)\b"),
    _compile_cue(
        1,
        r"\btoo \w+\b(?<!too and)",
        r"\b(?:unnecessary|unrelated|redundant|duplicat\w+|unused|no need|out of scope|by hand|deprecated|already)\b",
    ),
    _compile_cue(1, r"\b(?:doesn't|does not|don't|isn't|aren't|won't|can't|shouldn't|not|no such|nothing|missing)\b"),
    _compile_cue(1, r"(?<!\bi )\b(?:should|must|has to|have to|needs to|supposed to)\b"),
    _compile_cue(
        1,
        rf"{_CLAUSE_START}(?:use|keep|leave|restore|revert|undo|only)\b",
        r"[.,;] (?:remove|drop|just)\b|^remove .*\byour?\b",
    ),
    # Approval, a new request, or the user's own mistake.
    _compile_cue(
        -2,
        r"^(?:thanks|thank you|great|perfect|nice|good|looks good|lgtm|awesome|cool|yes|yep|yeah|sure)\b(?!.*\bbut\b)",
        r"^no\W+(?:thanks|thank you|that's (?:all|fine|it|ok)|(?:it )?looks? good|go ahead|all good|nothing)",
        r"\b(?:my (?:bad|mistake|fault)|go ahead|carry on|changed my mind|on second thought|never ?mind|i was wrong"
        r"|you(?:'re| are| were) right)\b",
        r"^(?:continue|go on|proceed|resume|retry|try again|keep going|commit|push)\W*$|^/\w",
        r"我(?:[说說搞弄写寫记記看])?[错錯]了|(?:私|僕)[がの]間違|[내제]가 (?:틀렸|잘못)",
        includes_questions=True,
    ),
    _compile_cue(
        -3,
        r"^(?:\w+[,.!] )?(?:(?:now|next|then|also|please),? )*(?:add|write|create|implement|build|generate|document"
        r"|investigate|look into|list|show|explain|summari[sz]e|describe|prepare|plan|set up|review|commit and)\b",
    ),
    _compile_cue(
        -1,
        r"^(?:\w+[,.!] )?(?:now(?! (?:the|it|this|that|there)\b)|next(?! time)|then|also)\b",
        r"^(?:can|could|would) (?:you|we) (?!not\b)|^let's\b(?! not)",
        includes_questions=True,
    ),
)
_NEGATIVE_ANSWER = re.compile(r"^(?:no+|nope|nah|不是|不要|不用|いいえ|いや|아니[요야오]?)\b\W*")
_MULTIPLE_WORDS = re.compile(r"\S \S*[^\W\d]|[\u3040-\u9fff]{5}")
_CHANGE_REQUEST = re.compile(
    r"\b(?:please|should|must|needs? to|instead|don't|do not|never|use|remove|missing|wrong)\b"
)


def extract_typed_text(text: str) -> str:
    """Return the user message `text` without the content that the client injected."""
    typed_text = _INJECTED_PART.sub("", text).rpartition("## My request for Codex:")[2].strip()
    return "" if _INJECTED_MESSAGE.match(typed_text) else typed_text


def is_correction(text: str, *, after_stop: bool = False, after_question: bool = False) -> bool:
    """Return True if the prompt `text` states that the agent made a mistake.

    `after_stop` means that the user interrupted the agent or refused a tool call, which makes a correction likely.
    `after_question` means that the agent asked a question, so a leading "no" is only the answer.
    """
    prose = _normalize_text(text)
    if after_question:
        prose = _NEGATIVE_ANSWER.sub("", prose)
    # A long prompt is usually a new task, and matches some cues by chance.
    score = -after_question - (len(prose) > _MAX_PROMPT_LENGTH)
    prose = prose[:_MAX_PROMPT_LENGTH]
    statements = _remove_questions(prose)
    for cue in _CUES:
        end_index = _WEAK_CUE_RANGE if cue.weight == 1 else _MAX_PROMPT_LENGTH
        if cue.pattern.search(prose if cue.includes_questions else statements, 0, end_index):
            score += cue.weight
    if after_stop and _MULTIPLE_WORDS.search(statements):
        # A short instruction replaces the stopped action. Users also stop the agent to ask or to add information.
        score += _MIN_CORRECTION_SCORE if len(prose) <= _WEAK_CUE_RANGE and "?" not in prose else 1
    return score >= _MIN_CORRECTION_SCORE


def states_rule(text: str) -> bool:
    """Return True if `text` states a prohibition, a convention or a replacement, as opposed to a single defect."""
    return bool(_RULE_CUE.pattern.search(_remove_questions(_normalize_text(text)[:_MAX_PROMPT_LENGTH])))


def requests_change(comment: str) -> bool:
    """Return True if the review `comment` asks for a change that is not marked as optional."""
    prose = _normalize_text(comment)
    return not prose.startswith(("nit", "optional")) and (is_correction(comment) or bool(_CHANGE_REQUEST.search(prose)))


def _normalize_text(text: str) -> str:
    """Return the prose of `text` in lower case, without pasted output and with missing apostrophes restored."""
    prose = _PASTED_TEXT.sub(" ", text[:4000]).strip().lower().replace("’", "'")
    return re.sub(r"\b(do|did|does|is|should|was)nt\b", r"\1n't", prose).replace("thats ", "that's ")


def _remove_questions(prose: str) -> str:
    sentences = (_QUESTION_CLAUSE.sub("", sentence.strip()) for sentence in _SENTENCE_BOUNDARY.split(prose))
    return "\n".join(filter(None, sentences))
