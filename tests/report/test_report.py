"""`meshrun report`, read as HTML and opened in a browser."""

import html
import json
import os
import re
import shutil

import pytest
import support
from support import refuse, succeed, tiny

HOSTILE = '<script>document.title="run"</script><img src="http://127.0.0.1:9/x"> $^$ & 日本'


@pytest.fixture(scope="module")
def hostile_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    pairs = folder / "<b>pairs.tsv"
    pairs.write_text(f"{HOSTILE}\t</td></table>\n" + "spell: 1\tone\n" * 7)
    model = folder / "_<i>$x^$"
    flags = ["--steps=4", "--log_every=1", "--eval_every=2", "--profile_steps=3:3", "--seed=1"]
    succeed(*tiny(model, pairs), f"--eval_file={pairs}", *flags)
    return model


def report(folder, *model_dirs):
    succeed("report", *model_dirs, f"--output_file={folder / 'page.html'}")
    return (folder / "page.html").read_text()


def test_every_part_is_there_and_users_text_is_escaped(hostile_run):
    assert "report.html" in succeed("report", hostile_run)
    page = (hostile_run / "report.html").read_text()
    for part in (
        *(
            "the step ran on 1 CPU device",
            "finished at step 4",
            "every device",
            "waiting for input",
        ),
        *("Loss per real token", "Real tokens a second"),
        *("inputs: 12.5% truncated at 32", "costliest ops", "<td>--seed</td>", "tiny.gin:3"),
    ):
        assert part in page
    assert HOSTILE in html.unescape(page) and not re.search("<(script|img|i>|b>pairs)", page)


def test_a_metric_that_never_leaves_zero_is_named_and_not_drawn(hostile_run, tmp_path):
    run = shutil.copytree(hostile_run, tmp_path / "run")
    records = [json.loads(line) for line in support.lines(run / "validation.jsonl")]
    for record, matches in zip(records, (0, 50), strict=True):
        record["metrics"] = {"loss": 1, "exact_match": matches, "bleu": 0}
    (run / "validation.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
    page = report(tmp_path, run)
    assert "Validation: exact_match" in page and "Validation: bleu" not in page
    assert "0 at every validation: bleu." in page


def test_runs_are_compared_with_a_live_one_and_with_older_kinds(hostile_run, tiny_run, tmp_path):
    live = tmp_path / "live"
    shutil.copytree(tiny_run, live, ignore=shutil.ignore_patterns("model.ckpt*"))
    (live / "metrics.jsonl").write_bytes((live / "metrics.jsonl").read_bytes()[:-30])
    older = [support.DATA / "formats" / "1", support.REFERENCE / "t5_1_0"]
    page = report(tmp_path, hostile_run, live, *older)
    assert "running or interrupted: at step 3 of 4" in page
    assert "<td>meshrun/seed</td><td>1</td><td>unbound</td>" in page
    assert "No proof of placement" in page and "operative_config.gin:" in page


def test_the_verdict_is_trainings_even_after_a_prediction(tiny_run, tmp_path):
    copy = shutil.copytree(tiny_run, tmp_path / "copy")
    failed = support.placement(copy) | {"ok": False, "mode": "predict", "verdict": "idle!"}
    (copy / "placement.json").write_text(json.dumps(failed))
    assert "idle!" not in report(tmp_path, copy)
    (copy / "run.json").write_text("{")
    assert re.search(r"FAILED in predict:</b>\s+idle!", report(tmp_path, copy))
    (copy / "placement.json").write_text(json.dumps(failed | {"ok": True, "traced": False}))
    assert "NOT PROVEN in predict:" in report(tmp_path, copy)


def test_an_unreadable_line_is_named_and_survives_a_resume(tiny_run, tmp_path):
    copy = shutil.copytree(tiny_run, tmp_path / "copy")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('my note\n{"step": 5, "lo')
    succeed(*tiny(copy), "--steps=5")
    assert "metrics.jsonl that are no record: 5." in succeed("report", copy)
    assert support.lines(copy / "metrics.jsonl")[4] == "my note"


def test_mistakes(tiny_run, tmp_path):
    assert "Name the run" in refuse("report")
    assert "does not exist" in refuse("report", tmp_path / "absent")
    assert "holds no run" in refuse("report", tmp_path)
    assert "in .html" in refuse("report", tiny_run, f"--output_file={tiny_run / 'metrics.jsonl'}")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": "low"}\n')
    assert "not as meshrun writes them" in refuse("report", tmp_path)


@pytest.fixture
def browser(tmp_path):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on the PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (
        *("headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"),
        *("disable-background-networking", "disable-component-update", "disable-dev-shm-usage"),
        *("host-resolver-rules=MAP * ~NOTFOUND", f"user-data-dir={tmp_path / 'profile'}"),
        *["no-sandbox"] * (os.geteuid() == 0),
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def visit(browser, path):
    """The console's messages, and the addresses that the page asked for."""
    browser.get(path.as_uri())
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
    urls = {one["request"]["url"] for one in asked if one["documentURL"] == path.as_uri()}
    return browser.get_log("browser"), urls - {path.as_uri(), "data:,"}


def test_a_browser_shows_it_with_no_error_and_no_request(browser, hostile_run, tmp_path):
    page = report(tmp_path, hostile_run)
    assert visit(browser, tmp_path / "page.html") == ([], set())
    assert HOSTILE in browser.execute_script("return document.body.innerText")
    assert browser.title.startswith("meshrun: ")
    (tmp_path / "unescaped.html").write_text(html.unescape(page).replace("Content-Security", "X"))
    errors, requests = visit(browser, tmp_path / "unescaped.html")
    assert errors and requests == {"http://127.0.0.1:9/x"} and browser.title == "run"
