"""The settings of `make docs`. Its source is the whole project, so the site and a clone share their links."""

import shardmill

project = "shardmill"
release = shardmill.__version__

root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "docs/reference/*"]
exclude_patterns = [".*", "demo", "site"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]
myst_heading_anchors = 4
smartquotes = False  # It would make a dash of the two hyphens before an option.

# Docstrings write `code` as Markdown does, and list the options that calls share under "Options".
default_role = "literal"
napoleon_custom_sections = [("Options", "params_style")]
autodoc_default_options = {"undoc-members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"

html_theme = "furo"
html_title = f"shardmill {release}"
html_show_copyright = False
html_copy_source = False


def show_examples_as_code(app, kind, name, member, options, lines):
    """An "Example:" section holds plain code, which Sphinx would take for prose."""
    lines[:] = [new for line in lines for new in (["Example::", ""] if line == "Example:" else [line])]


def skip_tuple_fields(app, kind, name, member, skip, options):
    """A named tuple's signature already lists its fields, whose docstrings only give their numbers."""
    return skip or (getattr(member, "__doc__", None) or "").startswith("Alias for field number")


def setup(app):
    app.connect("autodoc-skip-member", skip_tuple_fields)
    app.connect("autodoc-process-docstring", show_examples_as_code, priority=0)
