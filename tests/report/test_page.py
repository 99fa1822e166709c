import pytest

from otelprof._cli.main import main
from tests.support.browser import chromium
from tests.support.simulated import Job, on

MARKUP = '</script><img src=x onerror="window.ran=1"><b>$data'
COLOURS = """id => {
    const canvas = document.getElementById(id);
    const image = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return new Set(new Uint32Array(image.data.buffer)).size;
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def open_report(browser, tmp_path):
    page, trouble = browser.new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.url.endswith(".html") or trouble.append(request.url))

    def open_for(job, **identity):
        lines = job.write(tmp_path / "run.jsonl", **identity)
        assert main(["report", lines, "--html", str(tmp_path / "report.html")]) == 0
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_for
    page.close()
    assert trouble == []


def test_the_views_are_drawn_and_work_together(open_report):
    page = open_report(Job(on(2, data=40)))
    assert "Rank 2 is slow in data" in page.inner_text("#findings")
    assert page.input_value("#rank") == "2" and "forward" in page.inner_text("#legend")
    assert page.evaluate(COLOURS, "heat") > 5 and page.evaluate(COLOURS, "timeline") > 5
    whole = page.inner_text("#timeline-window")
    page.click("#zoom-in")
    assert page.inner_text("#timeline-window") != whole
    page.click("#zoom-reset")
    assert page.inner_text("#timeline-window") == whole
    step = int(page.input_value("#step"))
    page.press("#heat", "ArrowUp")
    page.press("#heat", "ArrowLeft")
    assert (page.input_value("#rank"), int(page.input_value("#step"))) == ("1", step - 1)


def test_the_reason_for_having_no_kernels_stands_in_for_them(open_report):
    page = open_report(Job().state({"otelprof.kernels.untraced": "Ask for them"}))
    assert page.inner_text("body").count("Ask for them") == 1
    assert "Ask for them" in page.inner_text("#kernels")


def test_markup_in_names_stays_text(open_report):
    page = open_report(Job(on(1, **{MARKUP: 60})), run_id=MARKUP, host=MARKUP + "{}")
    assert page.text_content("#run-name") == MARKUP and MARKUP in page.text_content("#findings")
    assert MARKUP[:30] in page.text_content("#legend")
    page.hover("#timeline", position={"x": 250, "y": 48})
    assert page.evaluate("window.ran") is None and page.locator("img").count() == 0


def test_it_stays_usable_at_1024_ranks(open_report, tmp_path):
    page = open_report(Job(on(777, backward=40), ranks=1024, steps=10))
    assert "Rank 777 is slow in backward" in page.inner_text("#findings")
    assert page.input_value("#rank") == "777"
    page.select_option("#order", "worst")
    page.select_option("#rank", "1023")
    assert page.evaluate(COLOURS, "heat") > 5 and page.evaluate(COLOURS, "timeline") > 5
    assert page.evaluate("document.documentElement.scrollHeight") < 4000
    assert (tmp_path / "report.html").stat().st_size < 10e6
