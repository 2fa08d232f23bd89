"""The report, as headless Chromium shows it."""

import json
import shutil
from pathlib import Path

import onnx
import pytest

from tests.int8.nets import classifier, kernel, net, quantize
from tests.models import parse

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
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
    convert(split_by_erf(), report=True, golden=True)
    page, manifest = show(), json.loads(Path("out/net.manifest.json").read_text())
    assert page.locator("body > :first-child h1").inner_text() == (
        "Verified on noise. Predicted: 2 DLA subgraphs, 1 node on the GPU."
    )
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


def test_a_node_on_the_gpu_leads_to_its_reason_and_fix(convert, show):
    convert(split_by_erf(), report=True)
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
    assert page.inner_text("h1").startswith("Not verified.")
    assert "the model was not run" in page.inner_text("#errors")


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7"])
def test_int8_layers_show_their_simulated_error(folder, show, target):
    quantize(classifier(), target=target, settings={"report": True, "io": "dla"})
    page = show("out.report.html")
    assert page.inner_text("h1") == "Verified; INT8 simulated. Predicted: 1 DLA subgraph, nothing on the GPU."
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
    for section in ("verdict", "maps", "fallbacks", "passes", "errors", "build"):
        assert "7}}<script>alert(2)<" in page.text_content(f"#{section}"), section
    assert "\u202e" not in page.content()
    assert "<\\u202e" in page.inner_text("#verdict")


@pytest.mark.parametrize("shape", ["deep", "wide"])
def test_5000_nodes_stay_readable(convert, show, shape):
    def source(index):
        return "x" if index == 0 or (shape == "wide" and index % 2 == 0) else f"t{index - 1}"

    body = " ".join(f"t{index} = {'Erf' if index % 400 == 7 else 'Tanh'}({source(index)})" for index in range(4999))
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
    assert page.evaluate("document.documentElement.scrollHeight") < 4000
    assert page.locator("#after .marks").get_attribute("d").count("M") >= 13
    assert Path("out/net.report.html").stat().st_size < 3e6
