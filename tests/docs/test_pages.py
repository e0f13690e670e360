"""The code in the README and the manual runs as it is written, and their links lead somewhere."""

import gc
import importlib.metadata
import importlib.util
import re
import shlex
import subprocess

import pytest

import dali_adapt
from dali_adapt.cli.main import commands

from ..cli.command import run
from ..helpers import ROOT, require

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
# test_recipes.py runs the recipes, and storage/test_s3.py the code that needs an S3 server.
RUN_ELSEWHERE = {"remote.md": ("py", "shell")}


def blocks(page, language):
    return [code for kind, code in FENCED.findall(page.read_text("utf-8")) if kind == language]


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def has_code(page):
    return not page.name.startswith("recipes") and (blocks(page, "python") or blocks(page, "sh"))


def check_command(words):
    """Commands that install packages or take minutes are checked without being run."""
    match words:
        case ["dali-adapt", "inspect", path]:
            commands.main(["inspect", path], standalone_mode=False)
        case ["dali-adapt", name, *options]:
            briefly = ["--seconds", "0.01"] if name == "bench" else []
            done = run(name, *options, *briefly)
            assert done.returncode == 0, done.stdout + done.stderr
        case ["make", *arguments]:
            subprocess.run(["make", "-n", *arguments], cwd=ROOT, check=True, capture_output=True)
        case ["pip", "install", project]:
            extras = importlib.metadata.metadata("dali-adapt").get_all("Provides-Extra")
            assert set(re.fullmatch(r"\.\[(.*)\]", project)[1].split(",")) <= set(extras)
        case ["python", "-m", module, *_]:
            assert importlib.util.find_spec(module)
        case ["python" | ".venv/bin/python" | "torchrun" | "accelerate", *arguments]:
            (script,) = [word for word in arguments if word.endswith(".py")]
            assert (ROOT / script).exists()
        case _:
            subprocess.run(words, check=True, capture_output=True)


@pytest.fixture
def no_garbage():
    """A page's variables form a cycle, and may hold a DALI pipeline or a DuckDB connection of the
    page's own. A forked worker lacks their threads, and crashes if it collects them."""
    gc.collect()
    yield
    gc.collect()


@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize("page", [*filter(has_code, PAGES)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    if page.name == "frameworks.md":
        require("accelerate")  # which is installed together with the other frameworks
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {"__name__": "page"})
    for line in filter(None, "".join(blocks(page, "sh")).splitlines()):
        check_command(shlex.split(line, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_no_code_that_is_never_run(page):
    languages = {language for language, _ in FENCED.findall(page.read_text("utf-8"))}
    assert languages <= {"python", "sh", "text", *RUN_ELSEWHERE.get(page.name, ())}
    assert "```" not in prose(page)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose(page)):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", prose(ROOT / "README.md")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_api_page_has_every_public_name():
    shown = re.findall(r"^::: dali_adapt\.(\S+)", prose(ROOT / "docs/api.md"), re.M)
    names = {*dali_adapt.__all__} - {"__version__", "integrations", "transforms"}
    names |= {f"transforms.{name}" for name in dali_adapt.transforms.__all__}
    names |= {"integrations.accelerate.prepare", "integrations.transformers.Trainer"}
    assert names <= set(shown)


def test_the_api_page_has_every_extra():
    extras = importlib.metadata.metadata("dali-adapt").get_all("Provides-Extra")
    page = prose(ROOT / "docs/api.md")
    assert {extra for extra in extras if f"`{extra}`" not in page} == {"dev", "test"}
