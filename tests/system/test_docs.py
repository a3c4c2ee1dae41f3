import re

import typer
from support import ROOT
from write_doc_tables import refreshed

import spotweld
from spotweld import compat, fusion
from spotweld.tools.commands import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_generated_tables_are_current():
    for page in PAGES:
        assert refreshed(page.read_text()) == page.read_text(), (
            "run python scripts/write_doc_tables.py"
        )
    reference = (ROOT / "docs" / "options.md").read_text()
    assert all(f"| `{name}` |" in reference for name in spotweld.Options().as_dict())


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_and_anchors_lead_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\(([^):]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name} links to {link}")
    assert not broken


def commands(command, words=()):
    if not hasattr(command, "commands"):
        yield " ".join(words), command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, name))


def test_the_api_reference_has_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    listed = set(re.findall(r"`(?:\w+\.)?(\w+)[`(]", text))
    modules = spotweld, compat, fusion, fusion.multidevice, fusion.pytorch_utils, fusion.schedule
    assert [name for module in modules for name in module.__all__ if name not in listed] == []


def test_the_api_reference_has_every_command_and_flag():
    rows = (ROOT / "docs" / "api.md").read_text().splitlines()
    for name, command in commands(typer.main.get_command(app)):
        (row,) = (row for row in rows if row.startswith(f"| `spotweld {name}"))
        flags = {flag for own in command.params for flag in own.opts if flag.startswith("--")}
        assert set(re.findall(r"`(--[\w-]+)`", row)) == flags, name
