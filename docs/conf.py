"""Builds the manual as a web site. From the repository's root:

    uv run --group docs sphinx-build --fail-on-warning --conf-dir docs . site

The pages are plain Markdown with no Sphinx markup, so that they also read well as files.
"""

import re

from pygments.lexers import TextLexer
from sphinx.application import Sphinx

project = html_title = "fedjax-ssp"
extensions = ["myst_parser"]
root_doc = "docs/index"
# The source folder is the repository's root, so that pages can link to the changelog and to configs/.
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "site"]
myst_heading_anchors = 4
highlight_language = "text"
html_theme = "furo"
html_extra_path = ["index.html"]
html_show_copyright = False
html_copy_source = False


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """Makes the sidebar from the index page: a group for each section, with the pages that its tables list."""
    if page != root_doc:
        return
    for section in source[0].split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        pages = "\n".join(re.findall(r"^\| \[.+?\]\((.+?)\.md\)", section, re.MULTILINE))
        if pages:
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def setup(app: Sphinx) -> None:
    """Registers the sidebar, and shows CSV examples as plain text, since Pygments has no lexer for them."""
    app.connect("source-read", add_navigation)
    app.add_lexer("csv", TextLexer)
