"""Whatever the manual points to exists, and so does whatever points to the manual."""

import re

import pytest
from docs.manual import PAGES, ROOT, SOURCE_FOLDERS, Page

FOLDERS = *SOURCE_FOLDERS, "benchmarks", "deploy", "examples", "scripts", "tests"
every_page = pytest.mark.parametrize("each", PAGES, ids=lambda each: each.name)


def anchors(page):
    """As GitHub makes them."""
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in page.sections}


def resolves(link, folder):
    path, _, anchor = link.partition("#")
    target = folder / path
    return target.exists() and (not anchor or anchor in anchors(Page.read(target)))


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", page.prose) if not link.startswith("https://")]


@every_page
def test_links_and_anchors_resolve(each):
    here = ROOT / each.name
    whole = [here.name + link if link.startswith("#") else link for link in links(each)]
    assert not [link for link in whole if not resolves(link, here.parent)]


@every_page
def test_no_two_headings_share_an_anchor(each):
    assert len(anchors(each)) == len(re.findall(r"(?m)^#+ ", each.prose))


def test_the_readme_lists_every_page():
    listed = {link for row in PAGES[0].rows for link in re.findall(r"\((docs/\S+\.md)\)", row[0])}
    assert listed == {each.name for each in PAGES[1:]}


def test_pages_that_other_files_name_exist():
    files = [file for folder in (*FOLDERS, ".ci", ".github") for file in (ROOT / folder).rglob("*")]
    files += [ROOT / "Makefile", ROOT / "pyproject.toml", ROOT / "CMakeLists.txt"]
    texts = {file: file.read_bytes() for file in files if file.is_file() and file.suffix != ".pyc"}
    named = [
        (file, link.decode())
        for file, text in texts.items()
        for link in re.findall(rb"(?<![\w.])docs/[\w-]+\.md(?:#[\w-]+)?", text)
    ]
    assert named
    assert not [(file, link) for file, link in named if not resolves(link, ROOT)]


@every_page
def test_the_files_targets_and_extras_that_a_page_names_exist(each):
    code = "\n".join([*each.spans, *(block.code for block in each.code("sh"))])
    paths = re.findall(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w/.*-]*", code)
    assert not [path for path in paths if not any(ROOT.glob(path.rstrip("/")))]

    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    assert set(re.findall(r"(?m)^make ([\w-]+)", code)) <= set(targets)

    project = (ROOT / "pyproject.toml").read_text()
    extras = re.findall(
        r"(?m)^([\w-]+) = ", project.partition("optional-dependencies]")[2].partition("\n[")[0]
    )
    assert {extra for named in re.findall(r'"\.\[(.*?)\]"', code) for extra in named.split(",")} <= set(
        extras
    )
    assert not re.search(r"""install ["']?feedline(?![\w/-]| deploy)|feedline\[""", code), "it is not on PyPI"


@pytest.mark.parametrize("topic", ["service", "cluster", "monitoring"])
def test_the_pages_on_services_put_trust_first(topic):
    assert links(Page.read(f"docs/{topic}.md"))[0] == "trust.md"
