"""The report, as headless Chromium shows it."""

import json
import shutil
from pathlib import Path

import onnx
import pytest

from surgery.commands.milliseconds import NEEDS_SHAPES, figure, ms
from surgery.pipeline.settings import default_passes
from tests.int8.nets import classifier, kernel, net, quantize
from tests.models import all_on_the_dla, parse

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
FORCED = all_on_the_dla(default_passes())
BOXES = "cells => cells.map(cell => { const box = cell.getBoundingClientRect(); return [box.x, box.y, box.width] })"


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)


@pytest.fixture
def show(browser):
    """Opens a report. It must ask for no other file, and raise no error or dialog."""
    page, events = browser.new_page(viewport={"width": 1200, "height": 800}, offline=True), []
    for event in ("request", "console", "pageerror", "dialog"):
        page.on(event, lambda each: events.append(each))

    def open_it(path="out/net.report.html"):
        events.clear()
        page.goto(Path(path).absolute().as_uri())
        assert len(events) == 1, events
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page

    yield open_it
    page.close()


def split_by_erf():
    return net("a = Conv(x, u) h = HardSwish(a) b = Conv(h, v) e = Erf(b) y = Conv(e, w)")


def test_shows_the_verdict_first_and_then_what_the_manifest_has(convert, show):
    convert(split_by_erf(), report=True, golden=True, passes=FORCED)
    page, manifest = show(), json.loads(Path("out/net.manifest.json").read_text())
    latency = manifest["latency"]
    assert page.locator("body > :first-child h1").inner_text() == (
        f"Estimated at {ms(latency['latency_ms'])}, with {ms(latency['gpu_ms'])} of GPU time. Verified on noise."
    )
    alone = {"latency_ms": latency["gpu_only_ms"], "range": latency["gpu_only_range"], "gpu_ms": latency["gpu_only_ms"]}
    assert page.locator("#figures dd").all_inner_texts() == [
        cell
        for each in (latency["raw"], latency, alone)
        for cell in (
            ms(each["latency_ms"]),
            f"{figure(each['range'][0])} to {ms(each['range'][1])}",
            ms(each["gpu_ms"]),
        )
    ]
    assert all(words in page.inner_text("#verdict") for words in ("Estimated, not measured", "2 DLA subgraphs"))
    devices = [node["device"] for node in manifest["placement"]["nodes"]]
    assert {each: page.locator(f"#after rect.{each}").count() for each in devices} == {
        d: devices.count(d) for d in devices
    }
    assert [page.locator(f"#before rect.{device}").count() for device in ("dla", "gpu")] == [3, 2]
    fills = {page.locator(f"#after .{each}").first.evaluate("cell => getComputedStyle(cell).fill") for each in devices}
    assert len(fills) == 3
    assert [page.locator(f"#{each} .marks").get_attribute("d").count("M") for each in ("before", "after")] == [4, 2]
    assert page.locator("#passes tbody td:first-child").all_inner_texts() == [
        each["name"] for each in manifest["passes"]
    ]
    assert "--useDLACore=0 --allowGPUFallback --fp16" in page.inner_text("#build")
    assert manifest["golden"]["command"] in page.inner_text("#build")
    errors = dict(zip(*(page.locator(f"#errors td:nth-child({n})").all_inner_texts() for n in (4, 1)), strict=True))
    assert (errors.keys(), page.locator("#errors .bar").count()) == (set("ahbey"), 5)
    assert all(0 < float(error) < 0.01 for error in errors.values())


def test_the_timeline_has_every_layer_on_one_axis(convert, show, surgery):
    convert(split_by_erf(), report=True, verify=False, passes=FORCED)
    page, estimate = show(), json.loads(surgery("estimate", "out/net.onnx", "--json").out)
    layers, latency = estimate["layers"], json.loads(Path("out/net.manifest.json").read_text())["latency"]
    lanes = {device: page.get_by_label(f"This result on the {device.upper()}") for device in ("dla", "gpu")}
    for device, lane in lanes.items():
        own = [layer for layer in layers if layer["device"] == device]
        titles = lane.locator("title").all_text_contents()
        assert [title.partition(" (")[0] for title in titles] == [layer["name"] for layer in own]
        assert all(f": {ms(layer['ms'])}, bound by " in title for layer, title in zip(own, titles, strict=True))
    assert [lanes["dla"].locator(".start").count(), lanes["gpu"].locator(".reformat").count()] == [2, 4]
    styles = (page.locator(f".lanes .{each}").first for each in ("dla", "gpu", "start", "reformat"))
    assert len({each.evaluate("bar => getComputedStyle(bar).fill") for each in styles}) == 4

    def length(title):
        boxes = page.locator(f"[aria-label^='{title} on'] rect").evaluate_all(BOXES)
        return max(x + width for x, _, width in boxes) - min(x for x, _, _ in boxes)

    times = {"Raw export": latency["raw"]["latency_ms"], "GPU alone": latency["gpu_only_ms"]}
    for title, time in times.items():
        assert length(title) / length("This result") == pytest.approx(time / latency["latency_ms"], rel=0.02)
    slowest = sorted((layer["ms"] for layer in layers), reverse=True)[:5]
    assert page.locator(".slowest td:first-child").all_inner_texts() == list(map(ms, slowest))
    page.set_viewport_size({"width": 360, "height": 700})
    assert max(x + width for x, _, width in show().locator(".lanes rect").evaluate_all(BOXES)) < 360


def test_the_grade_follows_the_estimate_and_not_the_subgraphs(convert, show):
    def graded(body, size, weight):
        tensor = f"float[1,{len(weight)},{size},{size}]"
        convert(parse(f"({tensor} x) => ({tensor} y) {{ {body} }}", w=weight), report=True, passes=FORCED)
        text = (page := show()).inner_text("#verdict")
        return page.get_attribute("#verdict", "class"), "2 DLA subgraphs" in text, "poor choice" in text

    heavy = "a = Conv <pads=[3,3,3,3]> (x, w) e = Erf(a) y = Conv <pads=[3,3,3,3]> (e, w)"
    assert graded(heavy, 32, kernel(128, 128, 7)) == ("good", True, False)
    assert graded("a = Conv(x, w) y = Softmax <axis=1> (a)", 384, kernel(4, 4)) == ("fair", False, True)


def test_a_dynamic_model_has_no_estimate(convert, show):
    model = parse("(float[N,4,8,8] x) => (float[N,4,8,8] y) { y = Conv(x, w) }", w=kernel(4, 4))
    convert(model, report=True, verify=False, target="gpu")
    page = show()
    assert page.inner_text("h1") == "The latency is not estimated. Not verified."
    assert (page.inner_text(".remark"), page.locator("#figures, #timeline").count()) == (NEEDS_SHAPES, 0)


def test_a_model_without_layers_has_no_timeline(convert, show):
    convert(parse("(float[1,4,8,8] x) => (float[1,4,8,8] y) { y = Identity(x) }"), report=True, verify=False)
    page = show()
    assert (page.inner_text("h1").startswith("Estimated at 0 ms"), page.locator("#timeline").count()) == (True, 0)


def test_a_node_on_the_gpu_leads_to_its_reason_and_fix(convert, show):
    convert(split_by_erf(), report=True, passes=FORCED)
    page = show()
    page.click("#after rect.gpu")
    assert all(words in page.inner_text("tr:target") for words in ("1 Erf", "--approximate"))
    page.locator("#before rect.gpu").first.click()
    assert all(words in page.inner_text("tr:target") for words in ("1 HardSwish", "The lower-for-dla pass"))


def test_constraints_and_fp32_have_their_own_fixes(convert, show):
    passes = [{"convert-dtype": {"keep_fp32": "b"}}, {"place-layers": {"gpu": "a", "dla": "y"}}]
    convert(net("a = Conv(x, u) b = Conv(a, v) y = Conv(b, w)"), report=True, passes=passes)
    text = show().inner_text("#fallbacks")
    assert all(words in text for words in ("the pattern 'a' puts it there", "Remove that pattern", "'b' keeps it"))


def test_what_was_not_measured_is_not_claimed(convert, show):
    convert(report=True, verify=False, target="gpu")
    page = show()
    assert page.inner_text("h1").endswith(" ms. Not verified.")
    assert page.locator("#figures h3").all_inner_texts() == ["Raw export", "This result"]
    assert page.locator(".lanes > span").all_inner_texts() == ["GPU", "GPU", ""]
    assert "the model was not run" in page.inner_text("#errors")


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7"])
def test_int8_layers_show_their_simulated_error(folder, show, target):
    quantize(classifier(), target=target, settings={"report": True, "io": "dla"})
    page = show("out.report.html")
    assert page.inner_text("h1").endswith("of GPU time. Verified; INT8 simulated.")
    assert "DLA INT8" in page.inner_text(".slowest")
    assert 0.003 < float(page.locator("#errors td").first.inner_text()) < 0.5


def test_names_cannot_inject_markup(convert, show):
    attack = "\"'><img src=x onerror=alert(1)>{{7*7}}<script>alert(2)<\u202e"
    closing = "</title></svg></code></pre></style>-->"
    model = split_by_erf()
    for node in model.graph.node:
        node.name += closing + attack
        for names in (node.input, node.output):
            names[:] = [name + closing + attack if name in "ahbey" else name for name in names]
    model.graph.output[0].name += closing + attack
    onnx.save(model, f"{attack}.onnx")
    passes = ["lower-for-dla", "convert-dtype", {"place-layers": {"gpu": ["a*", attack]}}]
    convert(input=f"{attack}.onnx", output=f"out/{attack}.onnx", report=True, golden=True, passes=passes)
    page = show(f"out/{attack}.report.html")
    assert page.locator("img, script, [onerror]").count() == 0
    for section in ("verdict", "timeline", "maps", "fallbacks", "passes", "errors", "build"):
        assert "7}}<script>alert(2)<" in page.text_content(f"#{section}"), section
    assert "\u202e" not in page.content()
    assert "<\\u202e" in page.inner_text("#verdict")


@pytest.mark.parametrize("shape", ["deep", "wide"])
def test_5000_nodes_stay_readable(convert, show, shape):
    def source(index):
        return "x" if index == 0 or (shape == "wide" and index % 2 == 0) else f"t{index - 1}"

    ops = ["Erf" if index % 400 == 7 else "Tanh" if index % 2 else "LeakyRelu" for index in range(4999)]
    body = " ".join(f"t{index} = {op}({source(index)})" for index, op in enumerate(ops))
    last = ", ".join(f"t{index}" for index in (*range(1, 4998, 2), 4998)) if shape == "wide" else "t4998"
    model = parse(
        f"(float[1,4,2,2] x) => (float[1,4,2,2] y) {{ {body} s = Sum({last}) y = Conv(s, w) }}", w=kernel(4, 4)
    )
    convert(model, report=True, passes=[], verify=shape == "deep")
    page = show()
    boxes = page.locator("#after rect").evaluate_all(BOXES)
    assert len({(x, y) for x, y, _ in boxes}) == len(boxes) == 5001
    assert all(width >= 6 and 0 < x < 1200 - width for x, _, width in boxes)
    assert page.locator("#after").bounding_box()["height"] < 900
    assert page.evaluate("document.documentElement.scrollHeight") < 4500
    assert page.locator("#after .marks").get_attribute("d").count("M") >= 13
    assert page.locator(".lanes rect").count() < 2500
    assert " layers: " in page.text_content(".lanes")
    assert Path("out/net.report.html").stat().st_size < 3e6
