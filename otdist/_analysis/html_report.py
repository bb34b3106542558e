"""An explanation as one HTML page. The plots are HTML elements, so every label is text."""

import base64
import contextlib
import html
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from PIL import Image
from torch import Tensor

from otdist._analysis.datasets import describe_pair
from otdist._embedding.sources.image_tensors import as_image_tensor, to_uint8

if TYPE_CHECKING:
    from otdist._analysis.explain import Explanation, Outlier

# A larger heat map does not fit the page's width.
_MAX_CLASSES = 30
# Longer class names and texts are truncated, so that one does not stretch its table or grid.
_MAX_HEADING_LENGTH = 32
_MAX_PREVIEW_LENGTH = 300
# The size of ``img`` in the style sheet.
_THUMBNAIL_PIXELS = 112

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 1000px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin: 1.8em 0 .2em } p { margin: .3em 0 .7em }
.note { color: #5a6577 } .alert { background: #fff3d6; padding: .6em .9em; border-radius: 4px }
.bar { display: flex; height: 14px; background: #e9edf3; min-width: 120px }
.bar i { background: #2f6fb7 } .bar i + i { background: #e39b3b }
.scroll { overflow-x: auto } .pair { display: flex; flex-wrap: wrap; gap: 0 3em }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th { font-weight: 500; text-align: right; white-space: nowrap } th, td { padding: 3px 8px }
.heat td { text-align: center; min-width: 2.2em; white-space: nowrap }
.heat thead th { writing-mode: vertical-rl; rotate: 180deg; text-align: left }
.rows { display: grid; gap: 12px; grid-template-columns: repeat(auto-fill, minmax(150px, 1fr)) }
.rows:has(q) { grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)) }
figure { margin: 0; font-size: 13px } figcaption { color: #5a6577 }
img { width: 112px; height: 112px; object-fit: contain; image-rendering: pixelated }
"""
_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class _Markup(str):
    """Text that is already HTML. ``_tag`` escapes every other child."""


def _tag(name: str, /, *children: Any, **attributes: str) -> _Markup:
    start = name + "".join(f' {k.rstrip("_")}="{html.escape(v)}"' for k, v in attributes.items())
    content = "".join(c if isinstance(c, _Markup) else html.escape(str(c)) for c in children)
    return _Markup(f"<{start}>" if name in ("img", "meta") else f"<{start}>{content}</{name}>")


def render_report(result: "Explanation", previews: tuple[list[Any], list[Any]]) -> str:
    (a, b), frechet_test = result.names, result.frechet_chance
    lines = [*describe_pair(result.a, result.b), *result.notes]
    transport_name = "Wasserstein cost" if result.flows is None else "OTDD"
    body = [
        _tag("h1", f"{a} against {b}"),
        *map(_render_note, lines),
        *_render_value(
            "Fréchet distance", result.frechet, frechet_test.floor, frechet_test.p_value
        ),
        *_render_terms({"Means": result.mean_share, "covariances": result.covariance_share}),
        *_render_value(transport_name, result.value, result.floor, result.p_value),
    ]
    if result.flows is not None and result.label_table is not None:
        body += _render_terms({"Features": result.feature_share, "labels": result.label_share})
        body += _render_classes(result, result.flows, result.label_table)
    outliers = result.outliers_a, result.outliers_b
    for name, rows, items in zip("AB", outliers, previews, strict=True):
        body.append(_tag("h2", f"The costliest rows of {name}"))
        body.append(_tag("div", *map(_render_outlier, rows, items), class_="rows"))
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width"),
        _tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _SECURITY_POLICY}),
        _tag("title", f"{a} against {b}"),
        _tag("style", _Markup(_STYLE)),
    )
    return "<!doctype html>" + _tag("html", head, _tag("body", *body), lang="en")


def _render_note(text: str) -> _Markup:
    return _tag("p", text, class_="note")


def _render_value(name: str, value: float, floor: float, p_value: float | None) -> list[_Markup]:
    test = "" if p_value is None else f" Permutation test: p = {p_value:.2g}."
    return [
        _tag("h2", f"{name}: {value:.4g}"),
        _tag("p", f"Sampling alone gives about {floor:.4g}.{test}"),
    ]


def _render_bar(*fractions: float) -> _Markup:
    return _tag("div", *(_tag("i", style=f"width:{each:.1%}") for each in fractions), class_="bar")


def _render_terms(fractions: dict[str, float]) -> list[_Markup]:
    caption = ", ".join(f"{name} {fraction:.0%}" for name, fraction in fractions.items())
    return [_render_bar(*fractions.values()), _render_note(caption)]


def _render_classes(result: "Explanation", flows: Tensor, label_table: Tensor) -> list[_Markup]:
    masses_a, masses_b = flows.sum(1), flows.sum(0)
    rows, columns = select_largest_classes(masses_a), select_largest_classes(masses_b)
    names_a = [str((result.classes_a or ())[index]) for index in rows]
    names_b = [str((result.classes_b or ())[index]) for index in columns]
    percentages = 100 * (flows / masses_a[:, None])[rows][:, columns]

    elements = [_tag("h2", "Where each class goes")]
    if result.crossed:
        crossed = result.crossed[:_MAX_CLASSES]
        pairs = "; ".join(f"{a} → {b} ({fraction:.0%})" for a, b, fraction in crossed)
        warning = f"Check the label map. These go mostly to another name: {pairs}."
        elements.append(_tag("p", warning, class_="alert"))
    caption = "Percent of each class of A (rows) moved to each class of B."
    if max(flows.shape) > _MAX_CLASSES:
        caption += f" Only the {_MAX_CLASSES} largest classes are shown."
    proportions_a = _render_proportions("A", names_a, masses_a[rows])
    proportions_b = _render_proportions("B", names_b, masses_b[columns])
    return [
        *elements,
        _render_note(caption),
        _render_heat_map(percentages.round(), names_a, names_b),
        _tag("h2", "Distances between classes"),
        _render_note("From each class of A (rows) to each class of B. Paler is nearer."),
        _render_heat_map(label_table[rows][:, columns], names_a, names_b),
        _tag("h2", "Class proportions"),
        _tag("div", proportions_a, proportions_b, class_="pair"),
    ]


def select_largest_classes(masses: Tensor) -> list[int]:
    """Return the sorted indices of the classes that a report shows."""
    return sorted(masses.topk(min(len(masses), _MAX_CLASSES)).indices.tolist())


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def _render_heading(name: str) -> _Markup:
    return _tag("th", _truncate_text(name, _MAX_HEADING_LENGTH), title=name)


def _render_heat_map(values: Tensor, rows: Sequence[str], columns: Sequence[str]) -> _Markup:
    maximum = float(values.max()) or 1.0

    def render_cell(value: float) -> _Markup:
        color = "#fff" if value > 0.65 * maximum else "inherit"
        style = f"background:rgba(30,90,165,{value / maximum:.2f});color:{color}"
        return _tag("td", f"{value:.3g}" if value else "·", style=style)

    body = (
        _tag("tr", _render_heading(name), *map(render_cell, row))
        for name, row in zip(rows, values.tolist(), strict=True)
    )
    head = _tag("thead", _tag("tr", _tag("td"), *map(_render_heading, columns)))
    return _tag("div", _tag("table", head, _tag("tbody", *body), class_="heat"), class_="scroll")


def _render_proportions(caption: str, names: Sequence[str], masses: Tensor) -> _Markup:
    rows, maximum = [], float(masses.max())
    for name, mass in zip(names, masses.tolist(), strict=True):
        cells = _tag("td", _render_bar(mass / maximum)), _tag("td", f"{mass:.1%}")
        rows.append(_tag("tr", _render_heading(name), *cells))
    return _tag("table", _tag("caption", caption), *rows)


def _render_outlier(row: "Outlier", item: Any) -> _Markup:
    name = f"row {row.id}" if isinstance(row.id, int) else str(row.id)
    caption = [name, *([] if row.label is None else [str(row.label)]), f"cost {row.cost:.3g}"]
    return _tag("figure", _render_preview(item, name), _tag("figcaption", " · ".join(caption)))


def _render_preview(item: Any, name: str) -> _Markup:
    if isinstance(item, str):
        return _tag("q", _truncate_text(item, _MAX_PREVIEW_LENGTH))
    if isinstance(item, Image.Image) or getattr(item, "ndim", 0) > 1:
        with contextlib.suppress(ValueError):  # Not every tensor that a callable takes is an image.
            return _tag("img", src=f"data:image/png;base64,{_encode_thumbnail(item)}", alt=name)
    return _Markup()


def _encode_thumbnail(item: Any) -> str:
    value_range = None
    if not isinstance(item, Image.Image):
        value_range = float(item.min()), float(item.max()) + 1e-9  # Nonempty for a constant image.
    pixels = to_uint8(as_image_tensor(item, value_range)).permute(1, 2, 0).squeeze(2)
    image, buffer = Image.fromarray(pixels.cpu().numpy()), io.BytesIO()
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
