"""A report page: one HTML file that loads nothing else."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from fedjax_ssp.report import figures

Table = tuple[Sequence[str], Sequence[Sequence[Any]]]


class PageSection(NamedTuple):
    title: str = ""
    note: str = ""
    table: Table | None = None
    figure: tuple[str, Figure] | None = None  # with the name of its file
    text: str = ""
    folded: bool = False
    is_chapter: bool = False  # its title heads the sections that follow


class Page(NamedTuple):
    title: str
    sections: Sequence[PageSection]
    reloads: bool = False

    @property
    def figures(self) -> dict[str, Figure]:
        return dict(section.figure for section in self.sections if section.figure)

    def render(self) -> tuple[str, dict[str, str]]:
        """Return the HTML, and each figure as SVG."""
        drawings = {name: figures.as_svg(figure) for name, figure in self.figures.items()}
        templates = jinja2.Environment(loader=jinja2.PackageLoader("fedjax_ssp.report", "."), autoescape=True)
        return templates.get_template("page.html.jinja").render(**self._asdict(), drawings=drawings), drawings
