"""Fits the Lark grammar of a tool's free-form input into a call, where it is one string."""

import json
import re
from graphlib import CycleError, TopologicalSorter

from pelton_tokenizer.chat.grammar.builder import string

# PostNorm quotes and brackets are optional, so that a missing one costs no second pass.
_TOKEN = re.compile(
    r"""(?P<comment>(?://|\#)[^\n]*|->\s*\w+)
    |%import\s+common\.(?P<common>\w+)(?![ \t]*->|\w)
    |"(?P<low>(?:\\.|[^"\\\n])+)"\.\."(?P<high>(?:\\.|[^"\\\n])+)"
    |(?P<string>"(?:\\.|[^"\\\n])*+"?)(?P<any_case>i\b)?
    |/(?P<regex>(?:\\.|[^/\\\n])++)/?(?P<flags>[imslux]*)
    |%[^\n"/]*
    |(?P<defined>^[ \t]*[?!]?)?\b(?P<rule>_?[a-z][a-z0-9_]*)\b(?P<colon>[ \t]*:)?
    """,
    re.VERBOSE | re.MULTILINE,
)
_ATOM = re.compile(
    r"""(?P<syntax>\(\?P?<\w+>|\(\?[a-z-]*[:)]|\{[\d, ]*\}|[()|*+?^$])
    |\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*+\]?
    |\\[pPxuU]\{[^}]*\}?|\\[pP].|\\x..|\\u....|\\?.""",
    re.VERBOSE,
)
# The terminals of Lark's `common` that can match a character which JSON escapes.
_COMMON = {
    "LF": r"/\n/",
    "CR": r"/\r/",
    "NEWLINE": r"/(\r?\n)+/",
    "WS": r"/[ \t\r\n]+/",
    "WS_INLINE": r"/[ \t]+/",
    "ESCAPED_STRING": r'/"([^"\\\n]|\\.)*"/',
    "SH_COMMENT": r"/#[^\n]*/",
    "CPP_COMMENT": r"/\/\/[^\n]*/",
    "SQL_COMMENT": r"/--[^\n]*/",
}
_ESCAPES = {'"': r'\\"', "\\": r"\\\\", "\n": r"\\n", "\r": r"\\r", "\t": r"\\t"}


def embed(lark: str, *, as_json: bool = False, closing: str = "") -> str:
    """The grammar of the same text and then `closing`; `as_json`, of its spelling in a string.

    llguidance's lexer never backs up, so it cannot end a terminal at the first half of an escape
    or of `closing`. A grammar without recursion therefore becomes one terminal.
    """
    regular = _is_regular(lark)

    def rewrite(token: re.Match[str]) -> str:
        if token["comment"]:
            return ""
        if name := token["rule"]:
            renamed = f"RULE_{name.upper()}" if regular else f"own_{name}"
            return renamed + (token["colon"] or "")
        return _in_json(token) if as_json else token[0]

    rules, end = _TOKEN.sub(rewrite, lark), string(closing) if closing else ""
    if regular:
        return f"start{'[lazy]' if closing else ''}: RULE_START {end}\n{rules}"
    return f"start: own_start {end}\n{rules}"


def _is_regular(lark: str) -> bool:
    uses: dict[str, set[str]] = {}
    current: set[str] = set()
    for token in _TOKEN.finditer(lark):
        if token[0].startswith("%ignore"):
            return False
        if token["rule"] and token["colon"]:
            current = uses.setdefault(token["rule"], set())
        elif token["rule"]:
            current.add(token["rule"])
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return False
    return True


def _in_json(token: re.Match[str]) -> str:
    if token["common"] in _COMMON:
        return f"{token['common']}: {_TOKEN.sub(_in_json, _COMMON[token['common']])}"
    if token["string"]:
        return string(string(json.loads(token["string"]))[1:-1]) + (token["any_case"] or "")
    if token["low"]:
        low, high = (ord(json.loads(f'"{token[end]}"')) for end in ("low", "high"))
        return _escaping_regex(rf"[\u{low:04x}-\u{high:04x}]", "")
    return _escaping_regex(token["regex"], token["flags"]) if token["regex"] else token[0]


def _escaping_regex(regex: str, flags: str) -> str:
    dot = r"[\s\S]" if "s" in flags or re.search(r"\(\?[a-z]*s", regex) else r"[^\n]"

    def rewrite(match: re.Match[str]) -> str:
        atom = dot if match[0] == "." else match[0]
        if match["syntax"] or not (escapes := _escapes_matched(atom)):
            return atom
        return rf'(?:[{atom}&&[^"\\\x00-\x1f]]|{"|".join(escapes)})'

    return f"/{_ATOM.sub(rewrite, regex)}/{flags}"


def _escapes_matched(atom: str) -> list[str]:
    """Python lacks Unicode's classes, but those that grammars use hold none of these."""
    try:
        pattern = re.compile(re.sub(r"\\p(\{\w*\}|.)|\[:\w+:\]", "a", atom))
    except re.error:
        return []
    return [escape for character, escape in _ESCAPES.items() if pattern.fullmatch(character)]
