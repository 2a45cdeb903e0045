import re
import sys
from html.parser import HTMLParser

import pytest

from gingham import GinghamError
from gingham.report.charts import Bar, bar_chart, line_chart
from gingham.report.page import paragraph, require_report, section, table, write_page

HOSTILE = '_<script>alert("$x^$ & 显卡")</script>'


class Parsed(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_text_stays_text_and_the_page_needs_nothing_else(tmp_path):
    parts = (
        paragraph(HOSTILE),
        table([HOSTILE], [[HOSTILE]]),
        bar_chart(HOSTILE, HOSTILE, [Bar(HOSTILE, 2, HOSTILE, (1, 3))]),
        line_chart(HOSTILE, HOSTILE, [0, 1], {HOSTILE: [1, 2]}),
    )
    write_page(tmp_path / "page.html", HOSTILE, {HOSTILE: HOSTILE}, section(HOSTILE, *parts))
    markup = (tmp_path / "page.html").read_text("utf-8")
    page = Parsed(markup)
    assert page.texts.count(HOSTILE) == 15 and page.tags.count("svg") == 2
    assert {"script", "link", "img"}.isdisjoint(page.tags) and "://" not in markup


def test_an_unknown_value_is_a_gap_in_the_line():
    chart = line_chart("load", "%", range(5), {"cpu": [1, 2, None, 3, 4]})
    line = re.search(r'<path d="([^"]*)"[^>]*stroke: #1f77b4', chart)[1]
    assert re.findall("[ML]", line) == ["M", "L", "M", "L"]


@pytest.mark.parametrize("series", [{}, {"gpu": [None, None]}])
def test_a_chart_may_be_empty(series):
    assert "load" in Parsed(line_chart("load", "%", [0, 1], series)).texts


@pytest.mark.parametrize(("name", "cause"), [(".", "is a folder"), ("no/a.html", "no folder")])
def test_an_unwritable_path_is_refused(tmp_path, name, cause):
    with pytest.raises(GinghamError, match=cause):
        require_report(tmp_path / name)


def test_asking_leaves_nothing_behind_and_a_tilde_is_home(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    path = type(tmp_path)("~/page.html")
    require_report(path)
    assert not list(tmp_path.iterdir())
    write_page(path, "not UTF-8: \udcff", {})
    assert [file.name for file in tmp_path.iterdir()] == ["page.html"]


def test_missing_matplotlib_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(GinghamError, match="pip install matplotlib"):
        require_report(tmp_path / "page.html")
