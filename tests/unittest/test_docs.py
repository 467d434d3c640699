"""The documentation's links, example and list of public names hold."""

import importlib
import re
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = sorted((ROOT / "docs").glob("*.md"))


def test_readme_example_runs():
    [example] = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    names = {}
    try:
        exec(example, names)
    finally:
        torch.set_default_device(None)
    assert names["out"].shape == names["v"].shape
    for written in (names["out"], names["pool"][5], names["pool"][2]):
        assert written.isfinite().all() and written.any()


def test_readme_lists_every_page():
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in README] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    for page in (ROOT / "README.md", *PAGES):
        links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
        for name, anchor in links:
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"


def test_documented_public_surface_is_what_the_modules_export():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(trtllm_kimi[\w.]*)` \| (.*) \|$", page, re.MULTILINE)
    assert rows
    for name, names in rows:
        module = importlib.import_module(name)
        assert re.findall(r"\w+", names) == module.__all__
        assert all(hasattr(module, each) for each in module.__all__)
