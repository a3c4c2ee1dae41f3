import re

from support import ROOT
from write_doc_tables import refreshed

import spotweld

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
