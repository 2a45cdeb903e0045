"""The page of a watch: a chart for each quantity, and a table of the curves."""

from collections.abc import Mapping
from pathlib import Path

from gingham.report.charts import line_chart
from gingham.report.page import paragraph, section, table, write_page
from gingham.watch.history import QUANTITIES, History


def write_report(path: Path, history: History, facts: Mapping[str, str]) -> None:
    curves = history.curves()
    charts = []
    for quantity in QUANTITIES:
        own = {label: curve for label, curve in curves.items() if curve.quantity is quantity}
        series = {label: curve.points for label, curve in own.items() if curve.peak is not None}
        if series:
            title = quantity.name.capitalize()
            charts.append(line_chart(title, quantity.unit, history.seconds, series))
    rows = [
        (label, curve.quantity.text(curve.mean), curve.quantity.text(curve.peak))
        for label, curve in curves.items()
    ]
    note = paragraph(
        "An engine device's memory is what gingham holds of it, in use or cached. CPU load is a "
        "share of all cores. What the system does not tell is unknown, and a gap in its curve."
    )
    summary = section("Summary", table(("Curve", "Mean", "Peak"), rows), note)
    write_page(path, "gingham watch", facts, section("Curves", *charts), summary)
