"""An IPython extension that adds E2B's `data` and `chart` formats to data frames and figures."""

import json
from typing import Any

import matplotlib.figure
import matplotlib.pyplot
import pandas
from e2b_charts import chart_figure_to_dict
from IPython.core.formatters import BaseFormatter
from traitlets import ObjectName, Unicode


class _JsonMimeFormatter(BaseFormatter):  # type: ignore[misc]
    format_type = Unicode()
    print_method = ObjectName()
    _return_type = dict, list


def _coerce_to_json(value: object) -> Any:
    """Convert values that JSON cannot represent to strings, and NaN and infinities to None."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def _format_data_frame(frame: Any) -> Any:
    return _coerce_to_json({str(name): column.tolist() for name, column in frame.items()})


def _format_chart(figure: Any) -> Any:
    try:
        return _coerce_to_json(chart_figure_to_dict(figure)) or None
    except Exception:  # The result still includes the figure as an image.
        return None


def load_ipython_extension(shell: Any) -> None:
    """Register the formatters with `shell`. IPython calls this when it loads the extension."""
    display_formatter = shell.display_formatter
    for format_name, value_type, format_value in (
        ("data", pandas.DataFrame, _format_data_frame),
        ("chart", matplotlib.figure.Figure, _format_chart),
    ):
        # Use a method, because Matplotlib's setup removes all formatters registered for figures.
        method_name = f"_repr_e2b_{format_name}_"
        setattr(value_type, method_name, format_value)
        formatter = _JsonMimeFormatter(
            parent=display_formatter, format_type=f"e2b/{format_name}", print_method=method_name
        )
        display_formatter.formatters[formatter.format_type] = formatter
    for container_type in dict, list:
        display_formatter.formatters["application/json"].for_type(container_type, _format_json)
    # Initialize Matplotlib during the template build, so that no sandbox has to.
    matplotlib.pyplot.figure().canvas.draw()
    matplotlib.pyplot.close()


def _format_json(value: object) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return None
