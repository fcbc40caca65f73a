import re
from xml.etree import ElementTree

import numpy as np
import pytest


def read_plot(page):
    return ElementTree.fromstring(re.search("<svg.*</svg>", page, re.S)[0])


def test_each_point_sits_where_the_axes_say_that_its_figures_are(against, tmp_path):
    results = against(concurrency=[4, 1], rate=[50], delay=0.005, report=tmp_path / "page.html")
    plot = read_plot((tmp_path / "page.html").read_text())
    ticks = [(each, float(each.text.replace(",", ""))) for each in plot.find("g").findall("text")[:-2]]
    across = np.polyfit(*zip(*[(float(t.get("x")), value) for t, value in ticks if not t.get("dy")], strict=True), 1)
    up = np.polyfit(*zip(*[(float(t.get("y")), np.log(value)) for t, value in ticks if t.get("dy")], strict=True), 1)

    points = {each.find("title").text.split(":")[0]: each.findall("circle") for each in plot.findall("g/g")}
    assert list(points) == ["1 client", "4 clients", "50/s"]
    for stage in results.stages:
        for dot, latency in zip(points[str(stage.load)], (stage.p99_ms, stage.p50_ms), strict=True):
            assert np.polyval(across, float(dot.get("cx"))) == pytest.approx(stage.requests_per_second, abs=0.5)
            assert np.exp(np.polyval(up, float(dot.get("cy")))) == pytest.approx(latency, rel=0.01)


def test_the_page_loads_nothing_and_a_servers_text_stays_text(against, tmp_path, capsys):
    name = "<script>alert(1)</script>\x1b[2J"
    against(described={"name": name, "backend": "<img>"}, report=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search(r"<script|<img|src=|url\(|@import|href=\"(?!data:)", page)
    assert "\x1b" not in capsys.readouterr().out


def test_a_test_with_no_right_response_still_has_a_page(against, tmp_path):
    against(lambda request, *_: request.answer(429), report=tmp_path / "page.html")
    assert "no request was served" in (tmp_path / "page.html").read_text()


def test_a_load_that_was_mostly_refused_is_neither_passed_nor_the_headline(against, tmp_path, capsys):
    ports = []

    def serve_few(request, y, number):
        if request.client_address not in ports:
            ports.append(request.client_address)
        return y if ports.index(request.client_address) < 5 else request.answer(429)

    results = against(serve_few, concurrency=[1, 16], delay=0.02, seconds=0.3, report=tmp_path / "page.html")
    light, overloaded = results.stages
    assert overloaded.requests_per_second > light.requests_per_second
    assert (light.sustained, overloaded.sustained) == (True, False)
    for shown in ((tmp_path / "page.html").read_text(), capsys.readouterr().out):
        assert "Passed" not in shown
        assert "did not sustain 16 clients" in shown
        assert re.search("Highest sustained throughput.* at 1 client", shown)
