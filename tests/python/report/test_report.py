"""The profile's page, in a browser with no network, and its trace."""

import itertools
import json
import shutil
import subprocess
import sys
import time

import pytest
import torch
from playwright.sync_api import sync_playwright
from torch import nn

import poptorch
import tremula
from support import Function, WithLoss, linear_batch, linear_model, options

MARKUP = '</title></td><img src=x onerror="alert(1)"><script>alert(2)</script>{{ 7*7 }}'


@pytest.fixture(scope="module")
def browse():
    with sync_playwright() as playwright:
        # Debian's, or else Playwright's own.
        browser = playwright.chromium.launch(executable_path=shutil.which("/usr/bin/chromium"))

        def open_page(path):
            page, complaints = browser.new_context(offline=True).new_page(), []
            page.on("request", lambda request: complaints.append(request.url))
            page.on("console", lambda message: complaints.append(message.text))
            page.goto(path.as_uri())
            assert complaints == [path.as_uri()]
            return page

        yield open_page
        browser.close()


def column(page, section, number=1):
    return page.locator(f".{section} td:nth-child({number})").all_text_contents()


@pytest.mark.usefixtures("no_cache")
def test_the_page_shows_the_model_and_its_names_stay_text(browse, tmp_path):
    layers = nn.Sequential(nn.Linear(40, 600), nn.ReLU())
    layers.add_module(MARKUP, nn.Linear(600, 500))
    opts = options(4).enableProfiling(tmp_path).modelName(MARKUP)
    trainer = poptorch.trainingModel(WithLoss(layers), opts)
    batch = torch.randn(1200, 40), torch.randn(1200, 500)
    trainer(*batch)
    assert (tmp_path / "profile.html").exists()  # in case the program is killed
    with tremula.profile(trainer) as profile:
        trainer(*batch)
    for _ in range(3):
        trainer(*batch)
    trainer.destroy()

    page = browse(tmp_path / "profile.html")
    assert page.locator("img, script").count() == 0
    assert page.locator("h2").text_content() == f"{MARKUP}, training"
    assert {f"net.{MARKUP}", "net.0"} <= set(column(page, "layers"))
    assert all(line.startswith(("support.py:", "(no")) for line in column(page, "lines"))
    assert len(column(page, "kernels")) == len(profile.kernels)
    assert (
        page.locator(".roofline circle").count() == sum(k.flops > 0 for k in profile.kernels) == 5
    )
    assert "f32[300,600]" in column(page, "peak", 2)
    assert column(page, "phases") == ["capture", "optimize", "plan", "generate code"]
    assert "Predicted for" in page.locator(".scaling p").first.text_content()
    assert column(page, "scaling", 2)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = sorted((e["tid"], e["ts"], e["dur"]) for e in events if e["ph"] == "X")
    for (core, start, length), (next_core, next_start, _) in itertools.pairwise(slices):
        assert core != next_core or start + length <= next_start + 0.01
    assert f"net.{MARKUP}" in {event["name"] for event in events}


def test_stages_have_their_own_cores(browse, tmp_path, monkeypatch):
    monkeypatch.setenv("TREMULA_PLACEMENT", "exact")
    monkeypatch.setenv("TREMULA_THREADS", "2")
    engine = {"autoReport.all": "true", "autoReport.directory": str(tmp_path)}
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", json.dumps(engine))
    model = nn.Sequential(nn.Linear(64, 64), poptorch.BeginBlock(nn.Linear(64, 64), ipu_id=1))
    poptorch.inferenceModel(model, options(8).enableProfiling("elsewhere"))(torch.randn(64, 64))
    page = browse(tmp_path / "profile.html")
    products = [page.locator(f".timeline .stage{n}", has_text="contract") for n in (0, 1)]
    rows = [{bar.get_attribute("y") for bar in bars.all()} for bars in products]
    assert rows == [{"0"}, {"22"}]


def test_the_advice_names_the_cause(browse, tmp_path):
    def advice_for(function, pause):
        folder = tmp_path / str(pause)
        model = poptorch.inferenceModel(Function(function), options().enableProfiling(folder))
        for _ in range(2 if not pause else 4):
            model(torch.randn(100_000))
            time.sleep(pause)
        model.destroy()
        return browse(folder / "profile.html")

    page = advice_for(lambda x: torch.special.airy_ai(x), 0)
    assert "special_airy_ai" in page.locator(".advice").text_content()
    assert "test_report.py" in column(page, "fallbacks", 2)[0]
    assert "waits" in advice_for(torch.neg, 0.3).locator(".advice").text_content()


def test_bad_settings(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(poptorch.Error, match="profile cannot go to"):
        poptorch.trainingModel(linear_model(), options().enableProfiling(tmp_path / "file"))(
            *linear_batch()
        )
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", "autoReport.all=true")
    with pytest.raises(poptorch.Error, match="JSON object"):
        poptorch.trainingModel(linear_model())(*linear_batch())


def test_the_commands(browse, tmp_path, monkeypatch):
    def tremula_command(*arguments):
        command = [sys.executable, "-m", "tremula", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    (tmp_path / "two.py").write_text(
        "import torch, poptorch\n"
        "layers = torch.nn.Linear(2, 2), torch.nn.Identity()\n"
        "models = [poptorch.inferenceModel(layer) for layer in layers]\n"
        "for model in models * 5: model(torch.ones(2))"
    )
    assert (
        str(tmp_path / "out" / "profile.html")
        in tremula_command("profile", "-o", "out", "two.py").stderr
    )
    page = browse(tmp_path / "out" / "profile.html")
    assert page.locator("h2").all_text_contents() == ["Linear, inference", "Identity, inference"]
    assert page.get_by_text("median of 4").count() == 2
    monkeypatch.setenv("TREMULA_THREADS", "3")
    assert "Threads      3\n" in tremula_command("info").stdout
