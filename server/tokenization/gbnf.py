"""Converts llama.cpp's GBNF to rules in llguidance's Lark dialect."""

import re
from collections.abc import Iterator
from itertools import groupby

from llguidance import gbnf_to_lark as gbnf

ESCAPE_OR_CONTROL = re.compile(r"\\U[0-9a-fA-F]{8}|\\.|[\x00-\x1f\x7f]")
WHITESPACE = re.compile(r"\[(?: |\\[tnr])*\]")


def convert_gbnf(source: str) -> tuple[str, list[str]]:
    """Return the Lark name of the `root` rule, and all rules. Raise ValueError for an invalid grammar."""
    try:
        parsed = gbnf.GrammarParser().parse(source)
    except gbnf.GbnfToLarkError as error:
        raise ValueError(str(error)[:300]) from None
    except (IndexError, AssertionError):
        raise ValueError("it ends in the middle of a rule.") from None
    # Generated names cannot collide with each other after case folding, or with the rules around this grammar.
    names = {name: f"gbnf_{index}" for index, name in enumerate(parsed)}
    if "root" not in names:
        raise ValueError("it has no rule named root.")
    for rule in parsed.values():
        rule.name, rule.comment = names[rule.name], ""
        for node in _walk_nodes(rule):
            if isinstance(node, gbnf.RuleRefNode):
                if node.name not in names:
                    raise ValueError(f"the rule {node.name[:60]} is not defined.")
                node.name = names[node.name]
            elif isinstance(node, gbnf.LiteralNode):
                node.value = ESCAPE_OR_CONTROL.sub(_convert_escape, node.value)
    # Below a start rule of its own, a root without recursion becomes one lexeme, which greedy lexing cannot misread.
    rules = {rule.name: rule for rule in parsed.values()}
    gbnf.resolve(rules | {"root": gbnf.RuleNode("root", gbnf.RuleRefNode(names["root"]), "")})
    root, all_rules = parsed["root"], list(parsed.values())
    if not root.rule_is_terminal:
        all_rules += _split_whitespace_from_lexemes(all_rules)
    return root.name, [str(rule) for rule in all_rules]


def _split_whitespace_from_lexemes(rules: list[gbnf.RuleNode]) -> list[gbnf.RuleNode]:
    """Make the parser read whitespace rules by character, and return new lexemes for the text around them.

    As a greedy lexeme, `num ::= [0-9]+ ws` would consume a line break that the grammar requires after it.
    """
    lexemes: list[gbnf.RuleNode] = []

    def extract_lexemes(node: gbnf.ASTNode) -> gbnf.ASTNode:
        if node.is_terminal():
            lexemes.append(gbnf.RuleNode(f"GBNF_PART_{len(lexemes)}", node, "", rule_is_terminal=True))
            return gbnf.RuleRefNode(lexemes[-1].name)
        if isinstance(node, gbnf.SequenceNode):
            runs = [(is_terminal, list(run)) for is_terminal, run in groupby(node.nodes, lambda n: n.is_terminal())]
            parts = [part for is_terminal, run in runs for part in ([gbnf.SequenceNode(run)] if is_terminal else run)]
            node.nodes = list(map(extract_lexemes, parts))
        elif isinstance(node, gbnf.AlternativeNode):
            node.alternatives = list(map(extract_lexemes, node.alternatives))
        elif isinstance(node, gbnf.RepetitionNode):
            node.node = extract_lexemes(node.node)
        return node

    terminals = [rule for rule in rules if rule.rule_is_terminal]
    demoted = [rule for rule in terminals if all(map(_is_whitespace, _walk_nodes(rule)))]
    users: list[gbnf.RuleNode] = []
    while demoted:
        for rule in demoted:
            rule.name, rule.rule_is_terminal = rule.name.lower(), False
        demoted = [rule for rule in terminals if rule.rule_is_terminal and not rule.alternatives.is_terminal()]
        users += demoted
    for rule in users:
        rule.alternatives = extract_lexemes(rule.alternatives)
    return lexemes


def _is_whitespace(node: gbnf.ASTNode) -> bool:
    if isinstance(node, gbnf.LiteralNode):
        return WHITESPACE.fullmatch(f"[{node.value}]") is not None
    if isinstance(node, gbnf.RegexNode):
        return WHITESPACE.fullmatch(node.rx) is not None
    return not isinstance(node, gbnf.RuleRefNode)


def _walk_nodes(node: gbnf.ASTNode) -> Iterator[gbnf.ASTNode]:
    yield node
    for child in node.children():
        yield from _walk_nodes(child)


def _convert_escape(match: re.Match[str]) -> str:
    """Rewrite what a GBNF literal allows and a Lark literal does not."""
    text = match[0]
    if text.startswith("\\U"):
        return chr(int(text[2:], 16))
    if text in ("\\[", "\\]"):
        return text[1]
    return text if text.startswith("\\") else f"\\u{ord(text):04x}"
