"""The manual's pages as blocks of code, and a reader who runs them in order."""

import ast
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@dataclass(frozen=True)
class Block:
    path: Path
    line: int
    language: str
    text: str

    def statements(self):
        """Each statement's text, below blank lines so that a traceback points into the page."""
        for node in ast.parse(self.text).body:
            first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
            lines = self.text.splitlines()[first - 1 : node.end_lineno]
            yield "\n" * (self.line + first - 1) + "\n".join(lines)

    def commands(self):
        """The arguments of each `calcarine` command."""
        lines = self.text.replace("\\\n", " ").splitlines()
        return [shlex.split(x, comments=True)[1:] for x in lines if x.startswith("calcarine ")]


def blocks(name, *languages):
    text = PAGES[name].read_text("utf-8")
    found = [
        Block(PAGES[name], text.count("\n", 0, match.start()) + 1, *match.groups())
        for match in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    ]
    return [block for block in found if not languages or block.language in languages]


class Reader:
    """Runs a page's Python. A set-up finds the statements to amend by a part of their text."""

    def __init__(self):
        self.names = {"__name__": "manual"}
        self._later, self._swaps, self._unused = {}, {}, set()

    def give(self, **names):
        self.names |= names

    def give_at(self, text, **names):
        """From the first statement with `text`, where the page moves on to other data."""
        self._later[text] = names
        self._unused.add(text)

    def swap(self, text, smaller):
        self._swaps[text] = smaller
        self._unused.add(text)

    def run(self, block):
        for statement in block.statements():
            for text in [text for text in self._unused if text in statement]:
                self._unused.remove(text)
                self.give(**self._later.get(text, {}))
            for text, smaller in self._swaps.items():
                statement = statement.replace(text, smaller)
            exec(compile(statement, block.path, "exec"), self.names)

    def finish(self):
        assert not self._unused, f"the set-up amends code that is gone: {self._unused}"
