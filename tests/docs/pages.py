"""The manual's pages, and the code in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
RUNNABLE = [ROOT / "README.md", ROOT / "docs/tutorial.md", *sorted(ROOT.glob("docs/tasks/*.md"))]
FENCED = re.compile(r"^(<!-- needs a real cloud -->\n)?```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    needs_cloud: str
    language: str
    code: str

    @property
    def file(self):
        """A block that begins with a file's name in a comment is that file."""
        return (name := re.match(r"# (\w+\.(?:py|toml))\n", self.code)) and name[1]


def blocks_of(page):
    return list(map(Block._make, FENCED.findall(page.read_text())))
