"""The page behind a token, and what it says about errors."""

import re
import time

from playwright.sync_api import expect

from tests.report.records import write_rewards
from tests.support.browser import viewing
from tests.support.processes import TOKENGYM, free_port, running


def test_the_printed_address_opens_the_page_and_loses_its_token(page, tmp_path):
    path, port = write_rewards(tmp_path / "a.jsonl", [[1, None], [1, None]]), free_port()
    with running([*TOKENGYM, "view", path, "--port", port, "--token", "s3cret"], lambda: True) as viewer:
        while not (printed := re.search(r"http://\S+", viewer.log())):
            assert viewer.poll() is None, viewer.log()
            time.sleep(0.05)
        page.goto(printed[0])
        expect(page.locator("#summary")).to_contain_text("(2 not scored)")
        assert "s3cret" not in page.url
        page.goto("about:blank")


def test_a_training_run_shows_its_errors_beside_its_scores(page, tmp_path):
    (tmp_path / "samples").mkdir()
    (tmp_path / "run.json").write_text('{"format": 1}')
    (tmp_path / "metrics.jsonl").write_text('{"phase": "train", "step": 1, "reward": 1, "episodes": 1, "errors": 3}\n')
    write_rewards(tmp_path / "samples" / "step-1.jsonl", [[1, None, None, None]])
    with viewing(tmp_path) as viewer:
        page.goto(viewer.url)
        expect(page.locator("figure h3")).to_contain_text(["Reward, errors left out", "Errors"])
        expect(page.locator(".tasks td")).to_contain_text("(3 not scored)")
        page.goto("about:blank")
