"""What the docs point to exists: pages, headings, source files and options."""

import re
import shlex

import pytest

from ckptfs.cli.main import program
from tests.support.docs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PACKAGES = [path.name for path in (ROOT / "ckptfs").iterdir() if path.is_dir()]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@each_page
def test_source_paths_exist(page):
    """A path is written from the root of the repository or of the package. One with NAME in it is a placeholder."""
    tops = "|".join(["ckptfs", "tests", "scripts", "docs", *PACKAGES])
    paths = re.findall(rf"(?<=[` ])(?:[\w/]+\.py|(?:{tops})/(?:\w+/)*)(?=[` ])", prose(page))
    paths = [path for path in paths if "NAME" not in path]
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "ckptfs" / path).exists()] == []


@each_page
def test_commands_parse_even_where_no_test_runs_them(page):
    code = "".join(re.findall(r"(?ms)^```(?:sh|console)$(.*?)^```$", page.read_text())).replace("\\\n", "")
    for line in re.findall(r"(?m)^(?:\$ )?ckptfs (.*)", code):
        for command in line.split(" && ckptfs "):
            verb, *arguments = shlex.split(command, comments=True)
            program.get_command(None, verb).make_context(verb, arguments)


def test_pages_that_the_source_names_exist():
    sources = [path for top in ("ckptfs", "tests", "scripts") for path in (ROOT / top).rglob("*.py")]
    names = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert [name for name in names if not (ROOT / name).exists()] == []


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
