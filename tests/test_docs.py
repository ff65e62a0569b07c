"""The examples, and the manual's code blocks."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(example, capsys):
    if "import timm" in example.read_text():
        pytest.importorskip("timm")
    runpy.run_path(str(example))  # each asserts its own result
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: path.stem)
def test_code_blocks(page):
    scope = {}
    for block in BLOCK.findall(page.read_text()):
        exec(block, scope)
    assert "flashpool" in scope
