"""The manual's study files and commands are valid, even those whose data are the reader's own."""

import pytest
from docs.pages import PAGES, ROOT, blocks
from typer.main import get_command

from calcarine.cli import app
from calcarine.study.file import read_study

STUDIES = {f"{name}:{b.line}": b.text for name in PAGES for b in blocks(name, "toml")}
STUDIES |= {path.name: path.read_text("utf-8") for path in sorted(ROOT.glob("examples/*.toml"))}
COMMANDS = [
    command
    for name in PAGES
    for block in blocks(name, "console", "sh", "")
    for command in block.commands()
]


@pytest.mark.parametrize("name", STUDIES)
def test_the_study_is_valid(name, tmp_path):
    text = STUDIES[name]
    # A fragment gets the keys that every study needs.
    text += "" if "[features" in text else "[features.raw]\n"
    text = text if "response" in text or "[bids]" in text else f"response = 'x.nii'\n{text}"
    (tmp_path / "study.toml").write_text(text, "utf-8")
    assert read_study(tmp_path / "study.toml").features()


def test_every_command_and_option_exists():
    known = get_command(app).commands
    assert len(COMMANDS) > 20
    for name, *arguments in COMMANDS:
        known[name].make_context(name, arguments)  # parses, and runs nothing
