"""The manual as a site: `make docs`."""

import re
from collections import defaultdict
from pathlib import Path

import calcarine
from calcarine.imports import public_names

project, release = "calcarine", calcarine.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", "calcarine"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
default_role = "literal"

INHERITED = "   :inherited-members: BaseEstimator, BaseException, Module, RegressorMixin\n"
# By the start of the module's name. The first that fits is taken.
TOPICS = {
    "streams.io": "Reading and writing",
    "streams.ephys": "Electrophysiology",
    "encoding.quality": "Electrophysiology",
    "streams": "Streams and runs",
    "encoding.features": "Feature spaces",
    "encoding.solvers": "Regressors",
    "encoding.statistics": "Statistics",
    "encoding.tuning": "Tuning",
    "encoding.semantics": "Semantic spaces",
    "encoding.alignment": "Networks",
    "encoding.cortex": "Cortex",
    "encoding": "Encoding models",
    "decoding": "Decoding",
    "calcarine": "Studies and reports",
}


def write_reference(folder: Path) -> None:
    """A page for each topic, from the public names' docstrings."""
    pages = defaultdict(str)
    for name, module in sorted(public_names().items()):
        topic = next(topic for start, topic in TOPICS.items() if module.startswith(start))
        if isinstance(getattr(calcarine, name), type):
            pages[topic] += f".. autoclass:: calcarine.{name}\n   :members:\n{INHERITED}\n"
        else:
            pages[topic] += f".. autofunction:: calcarine.{name}\n\n"
    folder.mkdir(exist_ok=True)
    for topic, text in pages.items():
        page = folder / f"{topic.lower().replace(' ', '-')}.rst"
        page.write_text(f"{topic}\n{'=' * len(topic)}\n\n{text}", "utf-8")


def keep_equations(app, what, name, described, options, lines):
    """In our docstrings, bars, stars and final underscores outside code are not markup."""
    for at, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", ":", "..")):
            lines[at] = re.sub(r"`[^`]*`|([|*]|_\b)", lambda m: f"\\{m[1]}" if m[1] else m[0], line)


def keep_shapes(app, what, name, described, options, lines):
    """Sphinx would link each word of "(lags, channels)" to some attribute of that name."""
    for at, line in enumerate(lines):
        field, text = (re.findall(r"^(:(?:var)?type \S+: )(.+)", line) or [("", "")])[0]
        if re.search(r"[( ]", text) and "`" not in text:
            lines[at] = f"{field}:emphasis:`{text}`"


def skip_routing(app, what, name, member, skip, options):
    """scikit-learn adds these to every estimator."""
    return True if re.fullmatch(r"set_\w+_request|get_metadata_routing", name) else None


def setup(app):
    write_reference(Path(__file__).with_name("reference"))
    app.connect("autodoc-process-docstring", keep_equations, priority=100)
    app.connect("autodoc-process-docstring", keep_shapes, priority=600)  # after napoleon
    app.connect("autodoc-skip-member", skip_routing)
