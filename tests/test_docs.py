import re
from pathlib import Path

import spotweld

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_every_option_is_documented_with_its_default():
    rows = re.findall(
        r"^\| `(\w+\.\w+)` \| `?(.+?)`? \|", "\n".join(map(Path.read_text, PAGES)), re.M
    )
    documented = {name: default for name, default in rows if name in spotweld.Options().as_dict()}
    defaults = spotweld.Options().as_dict()
    assert documented == {name: repr(value).replace("'", '"') for name, value in defaults.items()}


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
