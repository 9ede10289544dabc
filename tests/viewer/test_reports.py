"""The HTML reports in Chromium, in a laptop's window and in a narrow one."""

import shutil

import pytest

import phys2real
from phys2real.commands.main import main
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.report import write_report

NAME = "<img src=x onerror=alert(1)>"
DEPLOYMENTS = ["format-1/deployment", "format-2/deployment", "format-2/deployment-depth"]
OUTSIDE_ITS_PICTURE = """(shape) => {
    const inner = shape.getBoundingClientRect(), outer = shape.ownerSVGElement.getBoundingClientRect();
    return inner.left < outer.left || inner.right > outer.right || inner.top < outer.top || inner.bottom > outer.bottom;
}"""


@pytest.fixture(scope="module")
def reports(checkout, tmp_path_factory):
    """The folder of each kind of report, by a name."""
    root = tmp_path_factory.mktemp("reports")
    stored = checkout / "tests/released"
    folders = {name: shutil.copytree(stored / name, root / name) for name in DEPLOYMENTS}

    # A success at the time limit, and a failure whose object ends far outside the workspace.
    folders["mixed"] = shutil.copytree(stored / "format-2/deployment-obstacles", root / "mixed")
    mixed = DeploymentFolder(folders["mixed"])
    (trial,) = mixed.trials()
    mixed.write_trial(trial.model_copy(update={"stop": "time_limit"}))
    failure = {"number": 2, "stop": "object_outside", "success": False, "end": (0.95, 0.0, 0.0), "detail": NAME}
    mixed.write_trial(trial.model_copy(update=failure))
    for folder in folders.values():
        write_report(DeploymentFolder(folder))

    options = {"methods": ["vlm", "dr"], "scenarios": "top", "episodes": 4, "seconds": 1}
    folders["evaluation"] = phys2real.evaluate(["tblock", "any"], out=root / "evaluation", **options).folder
    folders["suite"] = phys2real.evaluate(
        "hammer", suite=True, methods=["vlm", "dr"], episodes=1, out=root / "s"
    ).folder
    folders["diagnosis"] = root / "diagnosis"
    logs = stored / "format-2/evaluation/logs/random-dr/trial-0001.csv"
    assert main(["diagnose", str(stored / "format-2/plate"), str(logs), "--out", str(folders["diagnosis"])]) == 0
    return folders


@pytest.fixture(scope="module")
def opened(browser, reports):
    page = browser.new_page()

    def open_report(name, width=1366):
        page.set_viewport_size({"width": width, "height": 768})
        page.goto((reports[name] / "report.html").as_uri())
        return page

    yield open_report
    page.close()


@pytest.mark.parametrize("width", [1366, 700])
@pytest.mark.parametrize("name", [*DEPLOYMENTS, "mixed", "evaluation", "suite"])
def test_a_report_opens_on_its_answer_and_one_small_table(opened, name, width):
    page = opened(name, width)
    assert "succeeded" in page.locator("p").first.inner_text()
    table = page.locator("table").first
    box = table.bounding_box()
    assert box["y"] + box["height"] < 768 and table.locator("th").count() <= 6


@pytest.mark.parametrize("width", [1366, 700])
@pytest.mark.parametrize("name", [*DEPLOYMENTS, "mixed", "evaluation", "suite", "diagnosis"])
def test_no_column_is_cut_off(opened, name, width):
    boxes = opened(name, width).locator("html, .scroll")
    assert set(boxes.evaluate_all("(boxes) => boxes.map((box) => box.scrollWidth - box.clientWidth)")) == {0}


def test_a_diagnosis_opens_on_its_object_and_how_the_trial_ended(opened):
    assert opened("diagnosis").locator("p").first.inner_text().startswith("The one attempt to push plate ")


def test_a_deployment_captions_each_trial_with_its_outcome_and_users_text_stays_text(opened):
    page = opened("mixed")
    success, failure = page.locator("figcaption").all_inner_texts()
    assert success.startswith("Trial 1 succeeded.") and "time_limit" not in page.locator("body").inner_text()
    assert failure.startswith("Trial 2 stopped because the object left the workspace") and NAME in failure
    assert page.locator("img").count() == 0


def test_an_object_that_ends_outside_the_workspace_is_still_in_its_picture(opened):
    ends = opened("mixed").locator("g.object").all()
    assert [end.evaluate(OUTSIDE_ITS_PICTURE) for end in ends] == [False, False]


def test_a_sample_of_the_failures_says_that_it_is_one(opened):
    page = opened("evaluation")
    assert page.get_by_text("8 of 8 trials failed. Six are shown.").count() == 2
    assert page.locator(".tiles figure").count() == 2 * 6
