"""The page about a job."""

import copy

import pytest

from shardplan import _report
from tests.client.report.test_figures import figures, kinds
from tests.client.report.test_memory import total
from tests.client.report.test_page import NAMES, OVERFLOWS
from tests.support.server_process import REPOSITORY_ROOT

DENSE = REPOSITORY_ROOT / "examples/llama-3-70b.json"
EXPERTS = {"model_type": "mixtral", "num_hidden_layers": 4}


def plan_job(client, model=DENSE, devices=64, **options):
    hardware = {"device": "h100", "devices": devices}
    return client.plan_job(
        model, hardware=hardware, sequence_length=4096, global_batch=64, **options
    )


@pytest.fixture(scope="module")
def job(client):
    return plan_job(client, layout={"pipeline": 4})


def test_header_says_what_was_asked(job, show):
    page, response = show(job), job.response
    assert page.each("h1, header .subtitle, header .muted") == [
        f"Training {response.model.description}",
        f"On {response.hardware}",
        "64 sequences of 4,096 tokens in a step · with megatron · fixed: pipeline 4",
    ]
    assert page.each("#assumptions li") == response.assumptions != []
    assert figures(page, "#speed")[1:] == [response.median_error, response.high_error]
    assert page.each("#nothing-fits, #free-plan") == []


def test_table_compares_the_candidates_on_one_scale(job, show):
    page, candidates = show(job), job.response.candidates
    assert len(candidates) > 1
    assert figures(page, "#candidates") == [
        figure
        for x in candidates
        for figure in (x.step_seconds, x.peak_memory_bytes, round(x.tokens_per_second))
    ]
    filled = "[...e.children].reduce((sum, part) => sum + parseFloat(part.style.width) / 100, 0)"
    slowest, budget = candidates[-1].step_seconds, job.response.memory_budget_bytes
    assert page.each("#candidates .where .bar", filled) == pytest.approx(
        [x.step_seconds / slowest for x in candidates], rel=1e-3
    )
    assert page.each("#candidates .how .bar", filled) == pytest.approx(
        [x.peak_memory_bytes / budget for x in candidates], rel=1e-3
    )


def test_choosing_a_candidate_shows_its_details(job, show):
    page, candidates = show(job), job.response.candidates
    for number, candidate in enumerate(candidates, 1):
        page.click(f"#candidates tbody tr:nth-child({number}) button")
        assert page.each("#chosen .sentences li") == candidate.parallelism
        assert page.each("#config pre") == [candidate.config]
        assert sum(kinds(page, "#time-kinds").values()) == pytest.approx(
            candidate.step_seconds + candidate.cost.hidden_seconds
        )
        assert figures(page, ".ranks") == [stage.peak_memory_bytes for stage in candidate.stages]
        assert len(page.each(".lanes li")) == 4
        assert len(page.each("#memory-curve")) == (number == 1)
    page.back()
    assert page.each("#config pre") == [candidates[-2].config]
    assert show(job, fragment="#layout=2").each("#config pre") == [candidates[1].config]


def test_each_stage_has_its_memory_over_the_step(job, show):
    page = show(job)
    for number, stage in enumerate(job.response.candidates[0].stages, 1):
        page.click(f".ranks tbody tr:nth-child({number}) button")
        assert sum(kinds(page, "#memory-kinds").values()) == total(stage.memory)
        assert figures(page, "#memory-curve .keys")[0] == max(map(total, stage.memory_curve))


def test_button_copies_the_config(job, show):
    page = show(job)
    page.call(
        "Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"]
    )
    page.click("#config button")
    assert page.evaluate("navigator.clipboard.readText()") == job.response.candidates[0].config


def test_says_that_nothing_fits_and_what_would(client, show):
    job = plan_job(client, devices=8)
    page, response = show(job), job.response
    assert f"A layout fits on {response.devices_needed} devices." in page.each("#nothing-fits")[0]
    assert figures(page, "#nothing-fits") == [
        response.candidates[0].peak_memory_bytes,
        response.memory_budget_bytes,
    ]
    assert page.each("#candidates .tag") == ["does not fit"] * len(response.candidates)
    assert len(page.each("#candidates .limit")) == len(response.candidates)


def test_claims_nothing_of_layouts_that_were_not_tried(client, show):
    (text,) = show(
        plan_job(client, devices=8, layout={"data": 8, "tensor": 1, "context": 1, "pipeline": 1})
    ).each("#nothing-fits")
    assert text.endswith("Only layouts with the fixed fields were tried.")
    assert "No larger" not in text


def test_says_why_the_trainer_cannot_run_a_layout(client, show):
    job = plan_job(client, EXPERTS, 8, trainer="torchtitan", layout={"zero": 1}, limit=1)
    page = show(job)
    assert page.each("#config h2, #config button") == ["Why torchtitan cannot run it"]
    assert page.each("#config pre") == [job.response.candidates[0].config]


def test_says_what_a_free_plan_gains_and_what_was_measured(client, show):
    model = {"model_type": "llama", "num_hidden_layers": 2}
    measured = {"layout": {"tensor": 2}, "step_seconds": 1.5}
    job = plan_job(client, model, 4, trainer="shardplan", measured=measured, with_requests=True)
    page, free = show(job), job.response.free_plan
    assert figures(page, "#free-plan")[:3] == [free.gain, free.step_seconds, free.peak_memory_bytes]
    assert page.each("#free-plan li") == free.parallelism
    assert "with tensor 2 was measured at 1.50 s" in page.each("#assumptions li")[0]


@pytest.mark.parametrize("text", NAMES[:4])
def test_text_stays_text(job, browser, tmp_path, text):
    response = copy.deepcopy(job.response)
    response.model.description = response.hardware = response.trainer.name = text
    response.assumptions[:] = response.candidates[0].parallelism[:] = [text]
    response.candidates[0].config = text
    (tmp_path / "job.html").write_text(_report.render_job(job.request, response), "utf-8")
    browser.open(tmp_path / "job.html")
    assert browser.each("pre, .sentences li") == [text] * 3
    assert len(browser.each("script, img")) == 2
    assert browser.complaints() == []


def test_narrow_window_hides_nothing(client, job, show):
    for shown in job, plan_job(client, EXPERTS, 16, trainer="torchtitan"):
        page = show(shown, width=360)
        assert not page.evaluate(OVERFLOWS)
        assert not any(page.each("td", "e.scrollWidth > e.clientWidth"))


def test_page_is_the_same_from_the_command_line(shardplan, job, show, tmp_path):
    flags = "--device=h100 --devices=64 --sequence=4096 --batch=64 --pipeline=4 --html=cli.html"
    shardplan("job", DENSE, *flags.split(), check=True)
    page = show(job)
    from_python = page.each("main", "e.innerHTML")
    page.open(tmp_path / "cli.html")
    assert page.each("main", "e.innerHTML") == from_python
