import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from phys2real import Belief, Controller
from phys2real.commands.main import main
from phys2real.estimation.prior import read_prior
from phys2real.estimation.vision.queries import Reply, judge
from phys2real.objects.model import load_object

ONE = ["prior", "tblock", "red.jpg", "--out", "prior.json"]
TWO = ["prior", "tblock", "red.jpg", "blue.jpg", "--out", "prior.json"]
SMALL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(autouse=True)
def photos(in_empty_folder):
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 48), colour).save(f"{colour}.jpg")


def test_the_prior_is_the_mean_of_the_answers_with_the_mean_of_their_sigmas(api, capfd):
    api.script = [api.answers(0.1 * k, k, 0.5, 1 + k) for k in range(10)]
    assert main([*TWO, "--note", "steel {head}", "--json"]) == 0
    printed = capfd.readouterr()
    result, stored = json.loads(printed.out), json.loads(Path("prior.json").read_text())
    assert (*result["mean"], *result["sigma"]) == pytest.approx((0.0045, 0.045, 0.005, 0.055))
    assert read_prior(Path("prior.json")) == Belief(result["mean"], result["sigma"])
    assert [answer["photo"] for answer in stored["answers"]] == ["red.jpg"] * 5 + ["blue.jpg"] * 5
    assert {answer["reasoning"] for answer in stored["answers"]} == {"A weight sits on the bar."}
    assert "Making 10 requests" in printed.err
    assert "Used 10,000 input and 500 output tokens" in printed.err
    assert Image.open("prior.png").width > 300

    request = api.requests[0]
    *_, prompt = blocks = request["messages"][0]["content"]
    assert [block["source"]["media_type"] for block in blocks if "source" in block] == ["image/jpeg", "image/png"]
    assert "steel {head}" in prompt["text"]
    assert "x = -10.0 to 10.0 cm" in prompt["text"]
    schema = request["output_config"]["format"]["schema"]
    assert schema["required"] == ["explanation", "x_cm", "y_cm", "sigma_x_cm", "sigma_y_cm"]
    assert schema["additionalProperties"] is False


def test_a_prior_for_another_object_gets_a_warning(api, caplog):
    api.script = [api.answers()]
    assert main(ONE) == 0
    assert Controller.load("tblock", prior="prior.json").prior.mean == pytest.approx((0, 0.04))
    assert not caplog.records
    Controller.load("hammer", prior="prior.json")
    assert "is a prior for 'tblock'" in caplog.text


def test_requests_run_concurrently(api):
    together = threading.Barrier(5, timeout=60)
    api.script = [lambda _: (together.wait(), api.answers())[1]]
    assert main(ONE) == 0
    assert len(api.requests) == 5


def test_useless_answers_are_dropped_and_counted(api, capfd):
    good = api.answers()
    whole = json.loads(good[2])["content"][1]["text"]
    api.script = [
        *(api.says("", "refusal"), api.says(whole, "max_tokens"), api.says(whole[:-9])),
        *(api.answers(y=float("nan")), api.answers(y="4"), api.answers(x=9, y=-9)),
        *(api.answers(sigma_x=0), api.answers(sigma_y=-1), api.answers(sigma_y=1e6), good),
    ]
    assert main([*TWO, "--queries", "7", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    faults = {"refused": 1, "cut off": 1, "malformed": 3, "outside the object": 1, "sigma of zero": 2}
    assert (result["kept"], result["dropped"]) == (5, faults | {"sigma too large": 1})
    assert (*result["mean"], *result["sigma"]) == pytest.approx((0, 0.04, 0.005, 0.015))


def test_too_few_answers_give_no_prior(api, capfd):
    api.script = [api.answers(), api.answers(), api.says("", "refusal")]
    assert main(ONE) == 1
    assert "2 of 5 answers count (dropped: 3 refused), and 3 are needed" in capfd.readouterr().err
    assert not list(Path().glob("prior*"))


def test_answers_that_contradict_each_other_get_a_warning(api, capfd):
    api.script = [api.answers(y=-8), api.answers(y=-8), api.answers(y=8)]
    assert main(ONE) == 0
    assert "disagree" in capfd.readouterr().out


@given(st.text() | st.dictionaries(st.sampled_from(["x_cm", "y_cm", "sigma_x_cm", "sigma_y_cm"]), st.floats()))
def test_any_reply_gives_a_fault_or_a_belief_on_the_object(tblock, said):
    usual = {"explanation": "", "x_cm": 0, "y_cm": 0, "sigma_x_cm": 1, "sigma_y_cm": 1}
    text = said if isinstance(said, str) else f"```json\n{json.dumps(usual | said)}\n```"
    verdict, _ = judge(Reply(text=text, fault=None, input_tokens=0, output_tokens=0), tblock)
    if isinstance(verdict, Belief):
        assert np.abs(verdict.mean).max() <= 0.1
        assert 0 < min(verdict.sigma) <= max(verdict.sigma) < 0.3
    else:
        assert said != {}


def test_passing_failures_are_retried(api):
    api.script = [
        api.fails(429, "rate_limit_error", retry_after="0.05"),
        api.fails(529, "overloaded_error"),
        (502, {}, "<html>Bad gateway</html>"),
        (0, {}, ""),
        api.answers(),
    ]
    assert main([*ONE, "--queries", "1"]) == 0
    assert len(api.requests) == 5


@pytest.mark.parametrize(
    ("response", "status", "requests", "cause"),
    [
        (lambda api: api.fails(401, "authentication_error", api.key), 2, 1, "key was refused"),
        (lambda api: api.fails(404, "not_found_error"), 2, 1, "another --model"),
        (lambda api: api.fails(400, "invalid_request_error", f"No credit on {api.key}."), 1, 1, "No credit on [key]"),
        (lambda api: api.fails(429, "rate_limit_error", retry_after="86400"), 1, 1, "rate limit"),
        (lambda api: api.fails(529, "overloaded_error"), 1, 6, "overloaded"),
        (lambda api: (200, {}, "<html>Sign in</html>"), 1, 1, "web page"),
        (lambda api: (200, {}, '{"ok": true}'), 1, 1, "not the API's reply"),
        (lambda api: (200, {}, '{"ok'), 1, 1, "not the API's reply"),
        (lambda api: (403, {}, "<html>Blocked</html>"), 1, 1, "proxy"),
        (lambda api: (0, {}, ""), 1, 6, "Cannot connect"),
    ],
)
def test_lasting_failures_end_in_a_clear_message(api, capfd, response, status, requests, cause):
    api.script = [response(api)]
    assert main([*ONE, "--concurrency", "1"]) == status
    errors = capfd.readouterr().err
    assert cause in errors.splitlines()[-1]
    assert api.key not in errors
    assert len(api.requests) == requests
    assert not Path("prior.json").exists()


def test_a_silent_server_times_out(api, capfd):
    api.script = [api.hangs]
    assert main([*ONE, "--timeout", "0.2"]) == 1
    assert "timed out" in capfd.readouterr().err


def test_nothing_is_paid_for_twice_and_the_key_is_stored_nowhere(api):
    api.script = [api.answers(), api.says(api.key), api.fails(400, "invalid_request_error"), api.answers()]
    assert main([*ONE, "--concurrency", "1"]) == 1
    assert (main(ONE), len(api.requests)) == (0, 3 + 3)
    assert (main([*TWO[:-1], "more.json", "--queries", "6"]), len(api.requests)) == (0, 6 + 7)
    for number, change in enumerate((["--note", "lead"], ["--model", "claude-sonnet-5-6"], ["--seed", "1"]), start=1):
        assert (main([*ONE[:-1], f"{number}.json", "--queries", "1", *change]), len(api.requests)) == (0, 13 + number)
    assert not any(api.key.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())


@pytest.mark.slow
def test_ctrl_c_keeps_the_replies_that_were_on_their_way(api):
    hanging = threading.Barrier(3 + 1, timeout=120)
    api.script = [api.answers(), api.answers(), lambda request: (hanging.wait(), api.hangs(request))[1]]
    with subprocess.Popen(
        [Path(sys.executable).with_name("phys2real"), *TWO, "--concurrency", "3"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
    ) as process:
        hanging.wait()
        process.send_signal(signal.SIGINT)
        assert any("Waiting up to" in line for line in process.stderr)
        api.script = [api.answers()]
        api.released.set()
        assert "carries on from 5 cached replies" in process.stderr.read()
    assert (process.returncode, main(TWO), len(api.requests)) == (1, 0, 10)


@pytest.mark.parametrize(
    ("command", "key", "cause"),
    [
        (ONE, "", "no API key"),
        (ONE, "line\nbreak", "line break"),
        ([*ONE, "--queries", "0"], "key", "--queries"),
        (["prior", "tblock", "--out", "prior.json"], "key", "1 to 50 photos"),
        (["prior", "tblock", "red.jpg", __file__, "--out", "prior.json"], "key", "not a whole JPEG"),
        (["prior", "tblock", "red.jpg", "--out", "blue.jpg"], "key", "already exists"),
        (["prior", "tblock", "red.jpg", "--out", "blue.jpg/prior.json"], "key", "Cannot write"),
        ([*ONE, "--provider", "local", "--model", "."], "key", "Cannot load"),
    ],
)
def test_bad_input_gets_one_line_before_any_request(api, capfd, monkeypatch, command, key, cause):
    monkeypatch.setenv("ANTHROPIC_API_KEY", key)
    assert main(command) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line
    assert not api.requests


def test_a_photo_named_like_the_picture_is_not_overwritten(api):
    api.script = [api.answers()]
    Image.new("RGB", (8, 8)).save("prior.png")
    assert main(["prior", "tblock", "prior.png", "prior.png", "--out", "prior.json"]) == 0
    assert (Image.open("prior.png").size, len(api.requests)) == ((8, 8), 5)
    assert Path("prior-2.png").is_file()


@pytest.mark.long
def test_the_small_open_model_is_asked_and_its_useless_answers_give_no_prior(capfd):
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except OSError:
        pytest.skip(f"{SMALL_MODEL} cannot be downloaded")
    assert main([*ONE, "--provider", "local", "--model", folder, "--queries", "2", "--max-tokens", "40"]) == 1
    assert re.search(r"Used [\d,]{3,} input .* 0 of 2 answers count", capfd.readouterr().err, re.DOTALL)
    first, second = (json.loads(path.read_text())["text"] for path in Path("home").rglob("*.json"))
    assert first != second
    assert not Path("prior.json").exists()


@pytest.mark.long
def test_the_benchmark_scores_an_answer_at_the_centroid_like_uniform_density(api, checkout, program, tmp_path):
    def at_the_centroid(request):
        prompt = request["messages"][0]["content"][-1]["text"]
        return api.answers(*map(float, re.search(r"balance at x = (\S+) cm, y = (\S+) cm", prompt).groups()), 9, 0.001)

    api.script = [at_the_centroid]
    options = ["--objects", "2", "--photos", "1", "--queries", "1", "--out", "out", "--json"]
    result = json.loads(program("python", checkout / "scripts/benchmark.py", "prior", *options, cwd=tmp_path).stdout)
    assert result["vision"]["rms_error"] == pytest.approx(result["uniform_density"]["rms_error"], abs=0.001)
    assert result["vision"]["rms_error"] > 0.003
    assert (result["with_prior"], result["vision"]["covered"]) == (2, [2, 0])
    assert load_object("out/object-1").mass > 0


def test_a_refusal_shows_its_category_and_is_asked_again(api, capfd):
    api.script = [api.says("", "refusal", "reasoning_extraction")]
    assert main(ONE) == 1
    assert "refused as reasoning_extraction" in capfd.readouterr().err
    assert "reasoning" not in json.dumps(
        [api.requests[0]["output_config"], api.requests[0]["messages"][0]["content"][-1]]
    )
    api.script = [api.answers()]
    assert main(ONE) == 0 and len(api.requests) == 10


def test_a_reply_that_failed_the_schema_is_sent_again_and_paid_for(api, capfd):
    api.script = [api.says('{"expl', "schema_enforcement_failed"), api.answers()]
    assert main([*ONE, "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert (result["kept"], len(api.requests), result["input_tokens"]) == (5, 6, 6000)
    api.script = [api.says("", "schema_enforcement_failed")]
    assert main([*ONE[:-1], "other.json", "--seed", "1", "--queries", "1"]) == 1 and len(api.requests) == 9


@pytest.mark.parametrize("code", ["enforced_spend_limit_reached", "contract_spend_limit_reached"])
def test_a_spend_limit_is_not_tried_again(api, capfd, code):
    error = {"type": "rate_limit_error", "message": "No.", "details": {"error_code": code}}
    api.script = [(429, {}, json.dumps({"type": "error", "error": error}))]
    assert main([*ONE, "--concurrency", "1"]) == 1
    assert "spend limit" in capfd.readouterr().err and len(api.requests) == 1


def test_a_reply_that_was_cut_off_is_asked_again_only_with_more_tokens(api, capfd):
    api.script = [api.says("{", "max_tokens")]
    for _ in range(2):
        assert main([*ONE, "--max-tokens", "50"]) == 1
    assert "--max-tokens" in capfd.readouterr().err and len(api.requests) == 5
    api.script = [api.answers()]
    assert main([*ONE, "--max-tokens", "20000"]) == 0
    assert [request["max_tokens"] for request in api.requests] == 5 * [50] + 5 * [20000]
