"""Sphinx's settings. The site's root is the checkout's, so a link that works in the checkout works there too."""

import re
import shutil
from pathlib import Path

project = html_title = "restride"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "benchmarks/*.md"]
exclude_patterns = [".*", "build"]  # Spares the search of virtual environments.
myst_heading_anchors = 6
smartquotes = False  # It would turn the -- of an option into a dash.

html_theme = "furo"
html_show_copyright = html_copy_source = html_use_index = False


def add_sidebar(app, page, source):
    """The sidebar lists the pages in the order of the README's section Manual, and then any others."""
    if page == root_doc:
        listed = re.findall(r"\]\(([\w/-]+)\.md\)", source[0].partition("\n## Manual\n")[2])
        pages = dict.fromkeys([*listed, *sorted(app.env.found_docs - {root_doc})])
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *pages, "```"])


def add_front_page(app, error):
    if not error:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_sidebar)
    app.connect("build-finished", add_front_page)
