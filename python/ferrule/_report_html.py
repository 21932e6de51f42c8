"""A report as one HTML page. It is built as a tree, so that the user's text can only be text."""

import collections
from collections.abc import Hashable
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ferrule._report import COLUMNS, SPARSE_COLUMNS, Report

_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; margin: 2em; color: #1c2330; background: #fff }
h2 { margin-top: 1.6em }
p { margin: .2em 0 }
pre { overflow-x: auto }
pre, td, svg { font: 12px/1.5 monospace }
table { border-collapse: collapse }
th, td { padding: .3em .7em; text-align: right; vertical-align: top; white-space: nowrap }
tr { border-bottom: 1px solid #dde2ea }
tr:target { background: #fff6d6 }
.step, .source { text-align: left; white-space: normal; overflow-wrap: anywhere }
.sparse th, .sparse td { text-align: left }
.step { min-width: 18em }
.bar { width: 130px; min-width: 130px }
.bar div { height: 1.3em; background: #3b73d1 }
.source span { color: #5b6678; margin-right: 1em }
.torch .bar div { background: #d9822b }
rect { fill: #f3f7fd; stroke: #3b73d1 }
rect.time { fill: #b9d0f5; stroke: none }
.torch rect { fill: #fdf5ec; stroke: #d9822b }
.torch rect.time { fill: #f5cfa3; stroke: none }
.end rect { fill: #fff; stroke: #98a2b3 }
path { fill: none; stroke: #7d889b }
marker path { fill: #7d889b }
"""
# The graph's geometry, in pixels.
_ROW, _BOX_HEIGHT, _GUTTER, _CHARACTER = 42, 24, 150, 7.3


def page(report: Report) -> str:
    html = Element("html", lang="en")
    head, body = _add(html, "head"), _add(html, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "title", f"Ferrule: {report.title}")
    _add(head, "style", _STYLE)
    _add(body, "h1", report.title)
    for line in report.summary():
        _add(body, "p", line)
    _add(body, "pre", report.fallback())
    if report.sparse:
        _add(body, "h2", "Sparse tensors")
        table = _add(body, "table", class_="sparse")
        for cells in (SPARSE_COLUMNS, *report.sparse):
            row = _add(table, "tr")
            for cell in cells:
                _add(row, "th" if cells is SPARSE_COLUMNS else "td", cell)
    if report.steps:
        _add(body, "h2", "Time profile")
        _profile(_add(body, "table"), report)
        _add(body, "h2", "Fused graph")
        _add(body, "p", "Steps run from top to bottom. Shading shows time. Weights are left out.")
        _graph(body, report)
    return f"<!doctype html>\n{ElementTree.tostring(html, 'unicode', method='html')}\n"


def _add(parent: Element, tag: str, text: str = "", /, **attributes: object) -> Element:
    """`class_` stands for "class", and `marker_end` for "marker-end"."""
    names = {name.rstrip("_").replace("_", "-"): str(value) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, names)
    element.text = text
    return element


def _relative_times(report: Report) -> list[float]:
    longest = max(step.seconds for step in report.steps) or 1.0
    return [step.seconds / longest for step in report.steps]


def _profile(table: Element, report: Report) -> None:
    header = _add(table, "tr")
    for column in (*COLUMNS, "", "source"):
        _add(header, "th", column, class_=column)
    for step, cells, time in zip(report.steps, report.rows(), _relative_times(report), strict=True):
        row = _add(table, "tr", id=f"step-{cells[0]}", class_="torch" if step.in_torch else "")
        for column, cell in zip(COLUMNS, cells, strict=True):
            _add(row, "td", cell, class_=column)
        _add(_add(row, "td", class_="bar"), "div", style=f"width: {time:.1%}")
        sources = _add(row, "td", class_="source")
        for location, code in step.sources:
            _add(_add(sources, "div"), "span", f"{location} ").tail = code


def _edges(report: Report) -> list[tuple[int, int]]:
    """Between nodes, which are the inputs, then the steps, then one for the results."""
    writers: dict[Hashable, list[int]] = collections.defaultdict(list)
    for node, tensor in enumerate(report.inputs):
        writers[tensor].append(node)
    edges = []
    for node, step in enumerate(report.steps, len(report.inputs)):
        edges += [(writer, node) for tensor in step.reads for writer in writers[tensor]]
        for tensor in step.writes:
            writers[tensor].append(node)
    last = len(report.inputs) + len(report.steps)
    edges += [(writer, last) for tensor in report.outputs for writer in writers[tensor]]
    return list(dict.fromkeys(edges))


def _graph(parent: Element, report: Report) -> None:
    steps = [f"{cells[0]}  {cells[1]}" for cells in report.rows()]
    labels = [*report.inputs.values(), *steps, "results"]
    width = round(_CHARACTER * max(map(len, labels))) + 20
    _add(parent, "br")
    svg = _add(parent, "svg", width=_GUTTER + width + 2, height=_ROW * len(labels))
    size = {"markerWidth": 8, "markerHeight": 8, "refX": 7, "refY": 4}
    _add(_add(svg, "marker", id="arrow", orient="auto", **size), "path", d="M1 1L7 4L1 7z")
    for start, end in _edges(report):
        _add(svg, "path", d=_path(start, end), marker_end="url(#arrow)")
    times = _relative_times(report)
    for node, label in enumerate(labels):
        index, top = node - len(report.inputs), node * _ROW + 1
        is_step = 0 <= index < len(steps)
        if is_step:
            kind = "torch" if report.steps[index].in_torch else ""
            group = _add(svg, "a", href=f"#step-{index + 1}", class_=kind)
        else:
            group = _add(svg, "g", class_="end")
        _add(group, "rect", x=_GUTTER, y=top, width=width, height=_BOX_HEIGHT, rx=3)
        if is_step:
            shade = {"width": round((width - 2) * times[index]), "height": _BOX_HEIGHT - 2}
            _add(group, "rect", class_="time", x=_GUTTER + 1, y=top + 1, **shade)
        _add(group, "text", label, x=_GUTTER + 10, y=top + 16)


def _path(start: int, end: int) -> str:
    """Straight down to the next node, and in an arc at the side to any other."""
    if end == start + 1:
        return f"M{_GUTTER + 40} {start * _ROW + _BOX_HEIGHT + 1}V{end * _ROW + 1}"
    side = _GUTTER - min(_GUTTER, 20 + 10 * (end - start))
    top, bottom = start * _ROW + 18, end * _ROW + 9
    return f"M{_GUTTER} {top}C{side} {top} {side} {bottom} {_GUTTER} {bottom}"
