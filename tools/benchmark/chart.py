"""Rendering of grouped durations as an SVG bar chart."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape

_SERIES_COLORS = "#0b7a53", "#8a8f98", "#c5c9d0"
_LABEL_WIDTH_PX = 170
_MAX_BAR_WIDTH_PX = 420
_CHART_WIDTH_PX = 760
_BAR_HEIGHT_PX = 15
_ROW_GAP_PX = 12
_TOP_MARGIN_PX = 36


def _render_text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def _render_rows(series_names: Sequence[str], rows: Mapping[str, Sequence[float]]) -> Iterator[str]:
    y = _TOP_MARGIN_PX
    for row_name, durations_ms in rows.items():
        label_y = y + _BAR_HEIGHT_PX * len(series_names) / 2 + 4
        yield _render_text(_LABEL_WIDTH_PX - 10, label_y, row_name, anchor="end")
        bars = zip(series_names, durations_ms, _SERIES_COLORS, strict=False)
        for series_name, duration_ms, color in bars:
            width = _MAX_BAR_WIDTH_PX * duration_ms / max(durations_ms)
            size_attributes = f'width="{width:.0f}" height="{_BAR_HEIGHT_PX - 2}"'
            yield f'<rect x="{_LABEL_WIDTH_PX}" y="{y}" {size_attributes} fill="{color}"/>'
            caption = f"{duration_ms:,.0f} ms, {series_name}"
            yield _render_text(_LABEL_WIDTH_PX + width + 6, y + _BAR_HEIGHT_PX - 4, caption)
            y += _BAR_HEIGHT_PX
        y += _ROW_GAP_PX


def render_bar_chart(
    title: str, series_names: Sequence[str], rows: Mapping[str, Sequence[float]]
) -> str:
    """Return an SVG document. Each row has one value in ms per series, and its own scale."""
    height = _TOP_MARGIN_PX + len(rows) * (_BAR_HEIGHT_PX * len(series_names) + _ROW_GAP_PX)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_CHART_WIDTH_PX}" height="{height}"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        _render_text(_LABEL_WIDTH_PX, 20, title),
        *_render_rows(series_names, rows),
        "</svg>\n",
    ]
    return "\n".join(lines)
