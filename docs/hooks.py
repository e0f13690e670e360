"""MkDocs hooks that add the files outside docs/ to the site.

Pages are written with the links that work in the repository. Here those links are turned into
links to the added pages.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_DOCS = Path(__file__).resolve().parent
_ROOT = _DOCS.parent
_ADDED = {
    _ROOT / "README.md": "index.md",
    _ROOT / "CONTRIBUTING.md": "contributing.md",
    _ROOT / "LICENSE": "licence.md",
    **{path: f"examples/{path.stem}.md" for path in sorted(_ROOT.glob("examples/*.py"))},
}
_ORIGINS = {name: path for path, name in _ADDED.items()}
_LINK_TARGET = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")

# Or the API reference would show these properties as methods.
griffe.stdlib_decorators["dali_adapt.sources.base._Default"] = {"property"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, name in _ADDED.items():
        text = path.read_text("utf-8")
        if path.suffix == ".py":
            text = f"# {path.name}\n\n````python\n{text}````\n"
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    name = page.file.src_uri
    origin = _ORIGINS.get(name, _DOCS / name)

    def on_the_site(link: re.Match[str]) -> str:
        target = (origin.parent / link[0]).resolve()
        return os.path.relpath(_DOCS / _ADDED.get(target, target), (_DOCS / name).parent)

    return markdown if origin.suffix == ".py" else _LINK_TARGET.sub(on_the_site, markdown)
