"""The tutorial's commands print what it says, and the links between the pages resolve."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

from running import REPOSITORY, environment

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# The parts of quoted output: an ellipsis, a place with its function, an exit status, a figure, a
# space, and any other character.
PART = re.compile(r"(\s*\.\.\.\s*)|(\w+\.py:\d+)(?: in \w+)?|(exit \d+)|(\d(?:[\d,.]*\d)?)|(\s+)|.")
PAGES = sorted(
    [*REPOSITORY.glob("*.md")]
    + [page for name in ("docs", "examples", "tests") for page in (REPOSITORY / name).rglob("*.md")]
)


def quotes(quoted, printed):
    """Whether `quoted` is in `printed`. Lines may break elsewhere, figures may differ, and the
    function after a place may be worded otherwise. Line numbers and exit statuses are exact."""

    def pattern(part):
        ellipsis, place, status, figure, space = part.groups()
        if place:
            return re.escape(place) + r"\b.{0,60}?"
        if status:
            return re.escape(status) + r"\b"
        return ".*?" if ellipsis else r"[\d,.]+" if figure else " " if space else re.escape(part[0])

    return bool(re.search(PART.sub(pattern, quoted.strip()), " ".join(printed.split())))


def test_a_quotation_may_differ_only_in_its_figures_and_its_frames():
    quoted = "LEAK of 2.0 MiB at a.py:25 in f,\n  held by total ...\nexit 3"
    printed = "LEAK of 12.5 MiB\n at a.py:25 in A.f, held by total (a.py:22)\nexit 3\n"
    assert quotes(quoted, printed)
    for old, new in [("LEAK", "SPIKE"), (":25", ":255"), ("total", "loss"), ("exit 3", "exit 0")]:
        assert not quotes(quoted, printed.replace(old, new)), new


def test_the_tutorial_does_what_it_says(tmp_path):
    """Python blocks are saved under the name on their first line, and a diff edits the latest one.
    Shell blocks are run, and a text block quotes the one before it."""
    variables = environment("host")
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), variables["PATH"]])
    blocks = FENCE.findall((REPOSITORY / "docs/tutorial.md").read_text())
    kinds = [kind for kind, _ in blocks]
    assert set(kinds) == {"python", "diff", "sh", "text"}
    assert all(kinds[at + 1] == "text" for at, kind in enumerate(kinds) if kind == "sh")

    outputs = []
    for kind, text in blocks:
        lines = text.splitlines(keepends=True)
        if kind == "python":
            file = tmp_path / lines[0].removeprefix("# ").strip()
            file.write_text(text)
        elif kind == "diff":
            old, new = ("".join(it[1:] for it in lines if it[0] != sign) for sign in "+-")
            assert file.read_text().count(old) == 1
            file.write_text(file.read_text().replace(old, new))
        elif kind == "sh":
            done = subprocess.run(
                ["sh", "-c", text],
                cwd=tmp_path,
                env=variables | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=400,
            )
            outputs.append(done.stdout)
            assert done.returncode == ("OutOfMemoryError" in done.stdout), done.stdout
        else:
            assert quotes(text, outputs[-1]), f"The page has:\n{text}\nIt printed:\n{outputs[-1]}"

    assert "LEAK" in (tmp_path / "before.html").read_text().upper()
    readme = FENCE.findall((REPOSITORY / "README.md").read_text())
    [sample] = [text for kind, text in readme if kind == "text"]
    assert quotes(sample, outputs[0]), outputs[0]


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    found = set()
    for heading in re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE):
        name = re.sub(r"\]\(.*?\)|[^\w\- ]", "", heading.lower()).replace(" ", "-")
        repeats = [name] + [f"{name}-{count}" for count in range(1, len(found) + 1)]
        found.add(next(it for it in repeats if it not in found))
    return found


def links(page):
    """Each relative link of a page, with the file and the anchor that it names."""
    prose = re.sub(r"(`+).+?\1", "", FENCE.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        path, _, anchor = unquote(link).partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        link
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# A job's `no_leaks`\n```sh\n# code\n```\n[`a`](#a-jobs-no_leaks) [b](https://b.example) "
        "`[c](c.md)` [d](d.md) [e](a.md#code) ![f](f.png)"
    )
    assert broken_links(page) == ["d.md", "a.md#code", "f.png"]


def test_the_readme_leads_to_every_page():
    linked = {target for _, target, _ in links(REPOSITORY / "README.md")}
    assert {page.resolve() for page in (REPOSITORY / "docs").rglob("*.md")} - linked == set()
