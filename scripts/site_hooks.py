"""Adds to the site what is outside docs/: the README as its home, and the files that pages link to.

Pages are written for the repository, so their links are moved here, and MkDocs then checks them all.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for page in list(files.documentation_pages()):
        page.content_string = _with_site_links(page, files, config)
    return files


def _with_site_links(page: File, files: Files, config: MkDocsConfig) -> str:
    folder = Path(page.abs_src_path or "").parent

    def moved(link: re.Match[str]) -> str:
        target = (folder / link[0]).resolve()
        if target == ROOT / "README.md":
            uri = "index.md"
        elif target.is_relative_to(DOCS):
            uri = target.relative_to(DOCS).as_posix()
        else:
            uri = f"source/{target.relative_to(ROOT).as_posix()}.txt"  # so that a browser shows it
            if target.is_file() and not files.get_file_from_path(uri):
                files.append(File.generated(config, uri, abs_src_path=str(target)))
        return os.path.relpath(uri, os.path.dirname(page.src_uri) or ".")

    return LINK.sub(moved, page.content_string)
