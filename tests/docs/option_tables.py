"""The docs' tables of options. `make format` writes them, and a test checks that it has."""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

from pelton_cli.commands.table import COMMANDS
from pelton_cli.options import vllm_flags
from pelton_cli.options.parsing import command_parser
from pelton_tokenizer.api.http.openai.body import FOREIGN_FIELDS

DOCS = Path(__file__).parents[2] / "docs"
PAGES = ("operating/options.md", "using/vllm.md", "using/api.md")
GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n)(?:\|.*\n)*")


def table(head, rows):
    def line(cells):
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"

    return line(head) + "|---" * len(head) + "|\n" + "".join(map(line, rows))


def marked(text):
    return re.sub(r"--device cpu|--[a-z][\w-]*|\b[A-Z]+_[A-Z_]*", r"`\g<0>`", text)


def sentence(text):
    return marked(text[:1].upper() + text[1:])


def options():
    commands = defaultdict(list)
    for name in COMMANDS:
        for action in dict.fromkeys(command_parser(name).options.values()):
            if action.dest != "help":
                commands[describe(action)].append(name)
    rows = [(usage, ", ".join(names), *rest) for (usage, *rest), names in commands.items()]
    return table(("Option", "Commands", "Default", "Meaning"), rows)


def describe(action: argparse.Action):
    meaning, _, default = action.help.partition(" (default: ")
    meaning, _, unset = meaning.partition("; unset: ")
    default = default.removesuffix(")")
    default = {"True": "on", "False": "off"}.get(default, default.removesuffix(".0"))
    usage = " ".join(filter(None, [", ".join(action.option_strings), action.metavar]))
    return f"`{usage}`", marked(unset) or default, sentence(meaning)


def vllm_entries(kind):
    return {name: entry for name, entry in vllm_flags.FLAGS.items() if isinstance(entry, kind)}


def aliases():
    rows = [
        (f"`{name}`", f"`{alias.option}`", sentence(alias.difference))
        for name, alias in vllm_entries(vllm_flags.Alias).items()
    ]
    return table(("vLLM's", "pelton's", "Difference"), rows)


def grouped(head, pairs):
    names = defaultdict(list)
    for name, text in pairs:
        names[text].append(f"`{name}`")
    return table(head, [(", ".join(group), sentence(text)) for text, group in names.items()])


def needless():
    pairs = [
        (f"{name} {'|'.join(entry.values or ())}".strip(), entry.why)
        for name, entry in vllm_entries(vllm_flags.Needless).items()
    ]
    return grouped(("Flag", "Why it is not needed"), pairs)


def unsupported():
    pairs = [(name, entry.cure) for name, entry in vllm_entries(vllm_flags.Unsupported).items()]
    return grouped(("Flag", "Instead"), pairs)


def refused():
    pairs = [
        (name, " or ".join(f"`{json.dumps(value)}`" for value in values) or "only null")
        for name, values in FOREIGN_FIELDS.items()
    ]
    return grouped(("Fields", "Accepted value"), pairs)


def current(page):
    tables = {make.__name__: make for make in (options, aliases, needless, unsupported, refused)}
    return GENERATED.sub(lambda match: match[1] + tables[match[2]](), (DOCS / page).read_text())


if __name__ == "__main__":
    for page in PAGES:
        (DOCS / page).write_text(current(page))
