"""The regular expressions for the wordings of English rules, and the normal form of the text that they match."""

import re

from capkit.text.sentences import CODE_SPAN

# Code is mapped to a private use area, so that no expression for prose matches inside it.
_ENCODING = {code: 0xE000 + code for code in range(128)}
_DECODING = {encoded: code for code, encoded in _ENCODING.items()}
CODE = "[\ue000-\ue07f]+"
_UNQUOTED_LITERAL = re.compile(r"(?<![^\s(])(?:--?[A-Za-z][\w-]*|[\w.-]*\w/[\w./-]*(?<!\.)|[\w-]{2,}(?:\.\w{2,})+)")
_DECORATION = re.compile(r"^\[[ x]\] |\]\([^)]*\)|[*\[\"“”\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]|(?<!\w)_+|_+(?!\w)")

NEVER = (
    r"(?:(?:never|do not|don't|must not),? under any circumstances?,?"
    r"|never(?:,? ever,?)?|(?:do|must|should|shall|may) (?:not|never)(?: ever)?|(?:don't|mustn't|shouldn't)(?: ever)?"
    r"|(?:are )?(?:not|never) (?:allowed|permitted) to|are (?:not|never) to|(?:are|is) forbidden (?:to|from)"
    r"|under no circumstances(?: should you| may you)?|refrain from|stay away from|steer clear of|cannot|can't)"
)
FORBIDDEN = (
    r"(?:(?:strictly |absolutely |completely )?(?:forbidden|prohibited|banned|disallowed|off[- ]limits)"
    r"|(?:not|never) (?:allowed|permitted))"
)
EDIT = r"(?:(?:manually|directly|hand)[- ])?(?:edit|modify|change|touch|alter|write to|make (?:any )?changes to)"
RUN = r"(?:(?:re-?)?run(?:ning)?|us(?:e|ing)|execut(?:e|ing)|invok(?:e|ing)|call(?:ing)?)"
BEFORE = r"(?:(?:right |just )?before|prior to|ahead of)"
PREAMBLE = re.compile(
    r"(?:(?:please|always|also|and|so|first|you|we|agents?|the agent|claude|contributors|must(?! n)"
    r"|should(?! n)|have to"
    r"|need to|it is (?:mandatory|required) to|are required to|remember to|(?:(?:make|be) sure"
    r"|ensure|verify|confirm)(?: to|(?: that)? you(?:'ve| have)?| that)?|just|simply|then"
    r"|(?:don't|do not|never) forget to|in this (?:repo|repository|project|codebase)),? )*"
)
EMPHASIS = re.compile(
    r"(?:,? (?:ever|at all|here|anywhere|please|always|directly|yourself|under any circumstances?|for any reason"
    r"|in (?:this|the) (?:repo|repository|project|codebase)|(?:in|from|via) (?:the shell|shell commands"
    r"|bash|the terminal)"
    r"|every time|each time|without exception|no exceptions|for everything|for anything|exclusively|in any form"
    r"|at any (?:time|point)|no matter what|(?:while|when) working(?: on| with)?|(?:on|with) this \w+))+$"
)
SEPARATOR = re.compile(r",? (?:and then|and|or|nor|then|followed by) |, | ?/ ?| \+ ")
ALTERNATIVE = re.compile(r",? or ")
RESTRICTION = re.compile(
    r"\b(?:if|when\w*|unless|except|only|for|in|on|from|like|such|e\.g|not|never|don't|no|without|after|while|maybe"
    r"|optional\w*|consider|try|ideally|prefer\w*|may|can|could|might|skip|relevant|affected|hooks?|will|is|are"
    r"|outside)\b"
)
_CHANGES = r"(?: (?:(?:any|your|the|a|all) )?(?:changes?|code|work|anything|commits?|branch|files))?"
_DETERMINER = r"(?:(?:a|an|any|each|every|the|your) )?(?:new )?"
TRIGGER_SUBJECT = re.compile(
    rf"(?:(?:you|we)(?: can| ever)? )?(?:(?:{RUN}|do|doing|attempting(?: to)?) )?{_DETERMINER}"
)
COMPLETION = re.compile(
    r"(?:you(?:'re| are)? )?(?:(?:finish|complet|finaliz|end)(?:e|ing)?(?: (?:up|(?:a|any|the|your) )?(?:task|work|turn"
    r"|changes?|session))?|done|deliver(?:y|ing)|wrap(?:ping)? up|hand(?:ing)? (?:off|back)(?: work)?"
    r"|(?:mark|consider|declar|call|report)"
    r"(?:e|ing)? (?:(?:a|any|the|your) )?(?:task|work|changes?|it) (?:as )?(?:complete|done|finished|ready))"
)
AFTER_CHANGE = re.compile(
    r"(?:after|when(?:ever)?|if|once|every time) (?:you(?:'ve| have)? )?(?:(?:(?:finished )?(?:mak(?:e|ing)|made) )?"
    r"(?:(?:any|every|each|all|a|your) )?(?:(?:rust|python|go|typescript|javascript) )?(?:code )?"
    r"(?:changes?|edits?|modifications?)|(?:(?:mak(?:e|ing) )?(?:any )?changes to"
    r"|(?:chang|edit|modify|modifi|updat|touch)(?:e|ed|ing)?) (?P<paths>.+))"
)
SOURCE_GLOB = "**/*.{c,cc,cpp,cs,go,java,js,jsx,kt,php,py,rb,rs,swift,ts,tsx}"
_SCRIPT_GLOB = "**/*.{js,jsx,ts,tsx}"
_ANY_TYPE = r"^[^/*'\"`]*(?:\bas|:) any(?:[,;)\[>]| =|$)"
# Code that belongs to one language: how a rule names it, the files, and an expression for a line that uses it.
FORBIDDEN_CODE = (
    (r"bare `except:?`(?: clauses| blocks)?|`except:`", "**/*.py", r"^\s*except\s*:"),
    (r"`(?:from \S+ )?import \*`|(?:wildcard|star) imports", "**/*.py", r"^\s*from \S+ import \*"),
    (r"`(?:# ?)?type: ?ignore`(?: comments)?", "**/*.py", r"^[^#'\"`]*#\s*type: ?ignore(?!\[)"),
    (r"`breakpoint\(\)`", "**/*.py", r"^\s*breakpoint\(\)"),
    (r"`(?:// ?)?@ts-ignore`(?: comments)?", _SCRIPT_GLOB, r"^\s*// ?@ts-ignore"),
    (r"`as any`(?: casts)?", "**/*.{ts,tsx}", r"^[^/*'\"`]*\bas any\b"),
    (r"(?:the )?`any` types?", "**/*.{ts,tsx}", _ANY_TYPE),
    (r"`console\.log(?:\(\))?`(?: statements| calls)?", _SCRIPT_GLOB, r"^\s*console\.log\("),
    (r"`var`", _SCRIPT_GLOB, r"^\s*var \w+ ="),
    (r"`dbg!(?:\(\))?`", "**/*.rs", r"^[^/\"]*\bdbg!\("),
    (r"`\.?unwrap(?:\(\))?`(?: calls)?", "**/*.rs", r"^[^/\"]*\.unwrap\(\)"),
    (r"`\.expect\(\)`(?: calls)?", "**/*.rs", r"^[^/\"]*\.expect\("),
    (r"`print(?:\(\))?`(?: statements| calls)?|print statements", "**/*.{py,swift}", r"^\s*print\("),
    (r"relative imports", "**/*.py", r"^\s*from \.+\S* import "),
    (r"default exports|`export default`", _SCRIPT_GLOB, r"^export default "),
    (r"(?:typescript )?enums|`enum`s?", "**/*.{ts,tsx}", r"^\s*(?:export )?(?:const )?enum \w"),
    (r"`(?:// ?)?eslint-disable`(?: comments)?", _SCRIPT_GLOB, r"/[/*] ?eslint-disable"),
)
# These names are ambiguous, unless a task shows that they refer to code.
ADVISORY_CODE = (
    (r"(?:the )?(?:`any`|'any'|any)(?: types?)?", "**/*.{ts,tsx}", _ANY_TYPE),
    (r"`Any`(?: types?| type annotations)?", "**/*.py", r"^[^#'\"]*(?::|->) Any\b"),
    (r"default component exports", "**/*.{jsx,tsx}", r"^export default "),
    (r"type aliases|types$", "**/*.{ts,tsx}", r"^\s*(?:export )?type \w+ = \{"),
    (r"`\.then\(\)`(?: chains)?|\.then\(\)(?: chains)?|promise chains", _SCRIPT_GLOB, r"^[^/*]*\.then\("),
    (r"(?:local|inline|function-level) imports", "**/*.py", r"^ {8,}(?:import \w|from \S+ import )"),
)
TEST_GLOB = "**/{test,tests,__tests__,spec,test_*.py,*_test.*,*.test.*,*.spec.*}{,/**}"
CODE_PROHIBITIONS = (
    rf"(?:{NEVER}(?: (?:(?:use|write|add|leave|call|import|introduce)(?: (?:any )?new)?))?|no|{FORBIDDEN}:?)"
    r" (?P<forbidden>.+)",
    rf"(?P<forbidden>.+?) (?:is|are) {FORBIDDEN}",
)
CODE_ITEM = re.compile(
    rf"(?:(?:the|using|deprecated|raw|bare|plain) )*({CODE})"
    r"(?: (?:comments?|statements?|calls?|decorators?|macros?|casts?|functions?|methods?|annotations?))?"
)
CODE_SCOPE = re.compile(
    rf"(?P<rule>.+?) (?:in|to|under|inside) (?:(?P<tests>tests|test (?:code|files))|(?P<path>(?:the )?{CODE}(?: \w+)?)"
    r"|(?:new |your |the )?code)"
)
NO_COAUTHOR = re.compile(
    rf"(?:{NEVER} (?:add|include|mention|use|put)|no) (?:yourself (?:as )?|claude as |an? |any |ai |the )*"
    r"['`]?co-?author(?:ed[- ]by|s|ship)?:?['`]?(?: (?:lines?|trailers?|footers?|attribution))?"
    r"(?: (?:in|on|to) (?:git )?commits?(?: messages?)?| or similar \w+)?"
)
CONVENTIONAL_COMMITS = re.compile(
    r"(?:(?:use|follow|write) (?:the )?|commit(?:s| messages) (?:must |should )?(?:follow|use) (?:the )?|commits: )"
    r"conventional commits?(?: (?:format|messages?|style|spec\w*|standard))*(?: for (?:all )?commit(?:s| messages))?"
)
# A task never asks for the exception, so these phrases do not restrict an advisory check.
ON_REQUEST = re.compile(
    r",? (?:unless|without|until) (?:(?:you(?:'re| are| were)?|i|the user|being|explicit(?:ly)?|specifically|user) )*"
    r"(?:ask(?:s|ed|ing)?|instruct(?:s|ed)|request(?:s|ed)?|told|permission|approval)"
    r"(?: (?:you|to|do|so|it|for|first))*$"
)
# Each pair rewrites soft wording as the strict wording that the grammar has.
SOFT_WORDINGS = (
    (r"^(?:try to )?avoid (?:using |adding |calling |(?:the )?us(?:ag)?e of )?", "never use "),
    (r"^(?:prefer|favou?r|use) (?:using )?(.+?) over (.+)", r"use \1 instead of \2"),
    (r"^prefer (?:using )?(.+ (?:instead of|rather than) .+)", r"use \1"),
    (r"^(?:prefer|favou?r|use) named exports(?: for functions)?$", "no default exports"),
    (r"^(?:prefer|favou?r|use) named exports for components$", "no default component exports"),
    (r"^(?:prefer|favou?r|use) absolute imports$", "no relative imports"),
)
_RUNNER_PREFIX = r"^(?:(?:\S+ (?:run|exec|-m)|npx|uvx|bunx)(?: -\S+)* )?(?:\S*/)?"
_TASK_PREFIX = r"^(?:make|just|task|mise|npm|pnpm|yarn|bun|go|cargo)(?: run)? "
# How a rule labels a command, and an expression for the common commands that have the same purpose.
COMMAND_PURPOSES = (
    (
        r"(?:(?:all|the|full|unit) )*(?:tests?|testing|test suite)",
        rf"{_RUNNER_PREFIX}(?:pytest|unittest|jest|vitest|rspec)\b|{_TASK_PREFIX}test\b",
    ),
    (
        r"(?:the )?lint(?:ing|ers?)?(?: (?:the )?code)?",
        rf"{_RUNNER_PREFIX}(?:ruff check|flake8|pylint|eslint|golangci-lint)\b|{_TASK_PREFIX}(?:lint|clippy|vet)\b",
    ),
    (
        r"(?:the )?format(?:ting|ter)?(?: (?:the )?(?:code|files))?",
        rf"{_RUNNER_PREFIX}(?:ruff format|black|prettier|gofmt|rustfmt)\b|{_TASK_PREFIX}(?:format|fmt)\b",
    ),
    (
        r"(?:the )?type[- ]?check(?:s|ing|er)?",
        rf"{_RUNNER_PREFIX}(?:mypy|pyright|tsc|ty check)\b|{_TASK_PREFIX}type-?check\b",
    ),
)
# Under these labels, the command itself shows its purpose.
NEUTRAL_LABEL = r"framework|standard|run|run all|command|"
DOCUMENTED_COMMANDS = (
    rf"{CODE}(?: in {CODE})?,? via (?P<code>{CODE})(?P<purpose>)",
    rf"(?:to )?(?:run(?:ning)? )?(?P<purpose>[a-z -]+?)(?::|,? (?:with|using|via|run|use):?) (?P<code>{CODE})",
    rf"(?:{RUN} )?(?P<code>{CODE})(?::| to| for) (?:run(?:s|ning)? )?(?P<purpose>[a-z -]+)",
)
PYTHON_RUNNER = re.compile(
    r"(?:(?:use|running tools:|(?:run|execute|prefix) (?:all )?(?:python )?"
    r"(?:tools|commands|scripts) (?:with|via|using))"
    r") `(?P<runner>(?:uv|poetry|pdm) run)(?: --\w+)?(?: <?(?:tool|command)>?| \.\.\.)?`"
    r"(?: (?:to run|for) (?:all |every )?(?:python )?(?:tools|commands|scripts)[a-z ]*)?"
)
PYTHON_COMMANDS = ("python", "python3", "pytest", "ruff", "mypy", "pyright")
PACKAGE_MANAGER = re.compile(
    r"(?:(?:only )?use(?: only)?|(?:we|this \w+) uses?|package manage(?:r|ment):) `?(?P<name>pnpm|yarn|bun|uv|poetry)`?"
    r"(?: (?:for|as|to) (?:(?:the|all|python|a|our) )*(?:package|dependenc|manage|install)[a-z ]*| for everything)?"
)
# The commands that each group of package managers installs with.
INSTALL_COMMANDS = (
    (
        "npm install",
        "npm i",
        "npm ci",
        "pnpm install",
        "pnpm add",
        "yarn install",
        "yarn add",
        "bun install",
        "bun add",
    ),
    ("pip install", "pip3 install", "python -m pip install", "uv add", "uv sync", "uv pip install", "poetry add"),
)
_EVERY_CHANGE = (
    r"(?: (?:for|with|on|after) (?:(?:every|each|all|any|a|new|your|user-facing|user-visible|notable) )*"
    r"(?:changes?|features?|functionality|code|commits?|prs?|pull requests?|(?:bug ?)?fix(?:es)?))?"
)
# A wording, and the files that it requires a change to whenever a source file changes.
COMPANION_CHANGES = (
    (
        r"(?:update|add (?:an?|a new) (?:entry|line|note) (?:to|in)|add a) (?:the )?`?(?i:changelog)(?:\.md)?`?"
        rf"(?: entry)?{_EVERY_CHANGE}",
        "**/{CHANGELOG,changelog}*",
    ),
    (
        rf"(?:add|write|include)(?: or update)? (?:unit )?tests{_EVERY_CHANGE}"
        r"|(?:each|every|all|new) (?:new )?(?:features?|changes?|code|(?:bug )?fix(?:es)?) "
        r"(?:needs?|requires?|must (?:have|include)) (?:an? )?(?:corresponding |regression |unit )?tests?",
        TEST_GLOB,
    ),
)
TYPE_HINTS = re.compile(
    r"(?:(?:use|add|include) type (?:hints|annotations)|type (?:hints|annotations) (?:are )?required)"
    r"(?: (?:for|on) (?:all|every) (?:code|functions?(?: signatures)?)| everywhere)?"
)
TRIGGERS = (
    (
        rf"(?:(?:mak|creat)(?:e|ing) {_DETERMINER})?(?:git )?commit(?:s|ting)?{_CHANGES}(?: to (?:git"
        rf"|the repo(?:sitory)?)| locally)?",
        "git commit",
    ),
    (
        rf"(?:git )?push(?:es|ing)?{_CHANGES}(?: to (?:(?:the|a|any) )?(?:remote(?: repository)?|origin|github)"
        rf"| upstream)?",
        "git push",
    ),
    (rf"(?:(?:open|creat|submitt?|rais)(?:e|ing)? {_DETERMINER})?(?:prs?|pull requests?)", "gh pr create"),
)
_COMMITS = r"(?: (?:(?:an?|any|your|the) )?(?:(?:existing|previous|last|prior|git) )?commits?)?"
FORBIDDEN_ACTIONS = (
    (r"(?:do a |git )?force[- ]?push(?:es|ing)?", ("git push --force", "git push --force-with-lease")),
    (rf"amend(?:s|ing)?{_COMMITS}|commit amend(?:s|ing)", ("git commit --amend",)),
    (rf"stash(?:es|ing)?{_CHANGES}|(?:the )?(?:git )?stash", ("git stash",)),
    (r"rebas(?:e|ing)", ("git rebase",)),
    (r"(?:skip|bypass)(?:p?ing)? (?:the )?(?:git |pre-commit |commit )?hooks", ("git --no-verify",)),
)
# A purpose restricts a prohibition, unless it is the only purpose of the command.
PURPOSES = (
    (r"find", r"(?:search|locat|look|find|list|file search)\w*(?: for| up)?(?: files| the (?:repo|codebase|tree))?"),
    (
        r"git stash",
        r"(?:sav|shelv|park|stash|set|put)\w*(?: aside| your| uncommitted| local| work| changes| in progress)*",
    ),
    (r"git commit --amend", r"(?:amend|rewrit|fix|chang|modify|edit)\w*(?: up)?(?: history|" + _COMMITS + ")"),
    (r"git.* --no-verify", r"commit|push|(?:skip|bypass)\w*(?: the)?(?: git| pre-commit)? (?:hooks|checks)"),
    (r"(?:npm|yarn|pnpm|pip|poetry).*", r"(?:install|manag|add)\w* (?:packages|dependencies)|package management"),
)
COMMAND_NOUN = re.compile(
    rf"(?:(?:(?:the )?use of|{RUN}|rely on|issue|perform|pass|passing|do|reach for|resort to|shell out to) )?"
    rf"(?:(?:the|a|any"
    rf"|either|bare|plain|raw|shell's|shell|unix|gnu) )*"
    r"(?:(?:shell |unix )?command )?(.+?)(?: (?:shell )?(?:commands?|flag|option|utility|binary|cli|tool|program))?"
)
REQUIRED_ITEM = re.compile(
    rf"(?:(?:{RUN}|the|an?|both|passing|then|lint|format|test|check|verify|validate|build|type-?check|do|ran"
    rf"|a (?:\w+ )?run of):? "
    rf"(?:(?!runs |automatically )[a-z-]+:? ){{0,6}})?(?P<code>{CODE})(?: (?:command|task|script|target))?"
    r"(?: (?:first|locally|successfully|once|beforehand|automatically))*"
    rf"(?: to (?:(?:update|refresh|regenerate) {CODE}|[a-z -]+))?"
)
ROOT_DIRECTORY = re.compile(r" (?:from|in|at) the (?:(?:repo|repository|project) )?root")
REMEDY = re.compile(
    r",? and (?:fix|address|resolve|make sure|ensure|confirm|verify|check that|wait for|get) [a-z' -]+$"
)
PASSES = (
    r"(?:(?:must|should|has to|have to|needs? to|is|are|has|have)(?: always)?(?: be| been| have been)? )?"
    r"(?:pass(?:es|ed|ing)?|succeed(?:s|ed)?|run|executed|green|clean|required|mandatory|comes?|goes)"
    r"(?: cleanly| first| locally| successfully)?"
)
ORDERINGS = (
    rf"{BEFORE} (?P<trigger>[^,:]+?)[,:] (?P<required>.+)",
    rf"{BEFORE} (?P<trigger>[^,:]+?)(?<!you) (?P<required>(?:always|you must|make sure|{RUN}) .+)",
    rf"(?P<required>.+?),? {BEFORE} (?P<trigger>[^:]+)",
    rf"(?P<required>(?:run|lint|test|format)[a-z ]*) {BEFORE} (?P<trigger>[^:]+?)(?::|,? with|,? using"
    rf"|,? by running|(?= {CODE}$)) (?P<code>.+)",
    rf"(?P<required>{RUN} .+?)(?: first,? (?:and )?(?:only )?|,? (?:and )?only )then (?P<trigger>.+)",
    rf"(?P<required>{RUN} .+?),? (?:and )?then (?P<trigger>commit|push)",
    rf"{NEVER} (?P<trigger>.+?) that (?:has|have)(?: not|n't) (?:passed|been through) (?P<required>.+)",
    r"(?:precede|preface) (?P<trigger>.+?) with (?P<required>.+)",
    rf"(?:{NEVER}|no) (?P<trigger>.+?) (?:without|until|unless|before) (?:first |having |a (?:passing"
    rf"|successful|clean) |you(?:'ve"
    rf"| have)? )*(?P<required>.+)",
    r"only (?P<trigger>.+?) (?:after|once) (?:you(?:'ve| have)? )?(?P<required>.+)",
    r"(?P<trigger>.+?) only (?:after|once) (?:you(?:'ve| have)? )?(?P<required>.+)",
    r"(?P<trigger>.+?) (?:(?:must|should|has to)(?: always)? (?:be preceded by|come after)|requires?|needs) "
    r"(?P<required>.+)",
    r"(?P<required>.+?) (?:must|should|has to)(?: always)? precede (?P<trigger>.+)",
    r"(?:when(?:ever)?|if|every time) (?:you(?:'re| are) (?:about|ready|going) to |you (?:want|need) to )?"
    r"(?P<trigger>[^,]+), (?P<required>.+ (?:first|beforehand)|first .+)",
)
FOLLOW_UPS = (
    rf"(?P<required>(?:{RUN} |{CODE} must ).+?),? (?P<condition>(?:{BEFORE}|after|when(?:ever)?|if|every time) .+)",
    rf"(?P<condition>(?:{BEFORE}|after|when(?:ever)?|if|once|every time) .+?)[,:] (?P<required>"
    rf"(?:[a-z]+ ){{0,4}}run .+)",
)
ORDERING_KEYWORD = re.compile(
    r"before|prior|ahead|without|until|unless|only|preced|require|first|then|needs|after| that ha"
)
PROHIBITIONS = (
    rf"(?:{NEVER}|no|it is {FORBIDDEN} to|{FORBIDDEN}(?: commands?)?:):? (?P<forbidden>.+)",
    rf"(?P<forbidden>.+?)(?: is| are|:) {FORBIDDEN}",
    rf"(?:the following|these)(?: git| shell)?(?: commands)? (?:are {FORBIDDEN}|{NEVER} be (?:used|run)): "
    r"(?P<forbidden>.+)",
    rf"{NEVER} {RUN} (?:any of )?(?:the following|these)(?: git| shell)?(?: commands)?: (?P<forbidden>.+)",
    r"neither (?P<forbidden>.+) (?:(?:may|should|must|can) (?:ever )?be (?:used|run)|is (?:allowed|permitted))",
    rf"(?P<forbidden>.+?) (?:{NEVER}|is (?:not|never) to) be (?:used|run|executed|invoked|called)",
    rf"(?:use|run) (?P<recommended>.+?),? (?:and|but) {NEVER} (?P<forbidden>{RUN} .+)",
    r"(?:stay away from|steer clear of) (?P<forbidden>.+)",
    r"avoid (?P<forbidden>.+) (?:at all costs|entirely|completely|altogether)",
    rf"(?:existing )?commits {NEVER} be (?P<forbidden>amend)ed",
    r"(?:(?:create|make|add) (?:an? )?(?:new|fresh|follow-up|separate) commits?|use (?:the )?\w+(?: (?:and"
    r"|or) \w+)? tools?"
    r"|use (?:a )?(?:wip commits?|worktrees?)),? (?:instead of|rather than|not|never) (?P<forbidden>.+)",
)
_USE = r"(?:(?:only )?(?:use|run)(?: only)?|(?:this|the) (?:repo|repository|project) uses|[a-z]+(?: [a-z]+)? with)"
SUBSTITUTIONS = (
    rf"{_USE} (?P<recommended>.+?),? (?:instead of|rather than|in place of|(?:and |but )?(?:not"
    rf"|never)) (?P<forbidden>.+)",
    rf"(?:instead of|rather than) (?P<forbidden>.+?),? (?:always )?{_USE} (?P<recommended>.+)",
)
WARNED_CODE = re.compile(
    rf"(?:including|includes|not even|nor) {CODE}(?:(?:,|,? and|,? or) {CODE})*|{CODE} (?:can )?(?:loses?"
    rf"|destroys?|drops?)\b"
)
_EDITED = r"(?:(?:manually|directly|hand)[- ])?(?:edited|modified|changed|touched)"
PATH_RULES = (
    rf"{NEVER} {EDIT}(?:(?:,|,? or) (?:{EDIT}|delete|create))*:? (?P<paths>.+?)(?: (?:by hand|manually))?",
    rf"(?P<paths>.+?) (?:is|are) (?:read-only|{FORBIDDEN})",
    rf"(?P<paths>.+?)(?: (?:is|are) (?:auto-?)?generated,? and)? {NEVER} be {_EDITED}(?: by hand| manually)?",
    rf"(?:editing|modifying) (?P<paths>.+?)(?: by hand| manually)? is {FORBIDDEN}",
    r"leave (?P<paths>.+?) (?:alone|untouched)",
)
PATH_ITEM = re.compile(
    r"(?:(?:the|any|all|a|generated|auto-generated|vendored|translated) )*"
    r"(?:(?P<contents>files?|anything|code|contents|docs) "
    rf"(?:in|under|inside|within|of) (?:the )?|files? (?:matching )?)?(?P<code>{CODE})"
    r"(?: (?P<noun>directory|directories|folder)| files?)?"
)


def encode_code(code: str) -> str:
    return code.strip().translate(_ENCODING)


def normalize_prose(text: str) -> str:
    """Return `text` in lower case and without Markdown decoration, with its code encoded to match `CODE`."""
    text = CODE_SPAN.sub(lambda span: encode_code(span[2]), text)
    text = _DECORATION.sub("", text.replace("’", "'").replace("❌", " never ").replace("🚫", " never "))
    text = " ".join(_UNQUOTED_LITERAL.sub(lambda literal: encode_code(literal[0]), text).lower().split())
    return re.sub(rf"^never (?={NEVER}|{FORBIDDEN}|no )", "", text).rstrip(".!;, ")


def quote_code(text: str) -> str:
    """Return the normalized `text` with its code decoded, between backticks."""
    return re.sub(CODE, lambda code: f"`{decode_code(code[0])}`", text)


def decode_code(text: str) -> str:
    return text.translate(_DECODING)
