"""The programs in examples/ and in the docs, as a user runs them."""

import re
import shlex
import sys

import click
import pytest

import otelprof
from otelprof._cli.main import COMMANDS, _group
from tests.support.backends import ROOT
from tools.write_reference import pages

# The steps that arrive, and a span or event that must be among them.
EXAMPLES = {
    "ranges.py": ([100, 101, 102], "converged"),
    "torch_profile.py": ([6, 7], "aten::linear"),
    "torch_handler.py": ([2, 3], "aten::linear"),
    "nvtx_ranges.py": ([0, 1, 2], "upload"),
    "scatter_gather.py": ([0], "scatter"),
    "jax_profile.py": ([3, 4], "update"),
    "jax_debug.py": ([4], "debug_print"),
    "unmodified.py": ([5, 6], "forward"),
    "lightning_trainer.py": ([5, 6], "aten::linear"),
    "hugging_face_trainer.py": ([5, 6], "aten::addmm"),
}
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    fenced = re.compile(rf"^```{language}\n(.*?)^```", re.M | re.S)
    return [
        pytest.param(text, id=f"{page.name}-{number}")
        for page in PAGES
        for number, text in enumerate(fenced.findall(page.read_text()))
    ]


def test_every_example_is_listed():
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == EXAMPLES.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example(jobs, shipped, name):
    runner = ("-m", "otelprof", "run") if name == "unmodified.py" else ()
    jobs.command(sys.executable, *runner, ROOT / "examples" / name).finish()
    spans, (steps, wanted) = shipped(), EXAMPLES[name]
    assert list(spans.steps()) == steps and (spans.named(wanted) or spans.events(wanted))


# What the docs' snippets take for granted.
SETTING = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.ones(40, 4), batch_size=4)
def train_step(batch):
    model(batch).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("source", blocks("python"))
def test_a_snippet_in_the_docs_ships_steps(shipped, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if source.startswith("# exporters.py"):
        (tmp_path / "exporters.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        with otelprof.profile(exporter="exporters:to_file") as prof:
            prof.step()
        assert "rank 0" in (tmp_path / "spans.txt").read_text()
    else:
        exec(SETTING + source, {"__name__": "snippet"})
        assert shipped().steps()


def test_the_generated_pages_are_current():
    for path, text in pages().items():
        assert path.read_text() == text, "run `make docs`"


@pytest.mark.parametrize("source", blocks("sh"))
def test_the_docs_commands_parse(source):
    for line in source.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["make"]:
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        for at, word in enumerate(words[:-1]):
            if word == "otelprof" and words[at + 1] in COMMANDS:
                command = _group.get_command(click.Context(_group), words[at + 1])
                assert command.make_context(word, [w for w in words[at + 2 :] if w != "&"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
