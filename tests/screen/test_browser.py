"""The pages in a real browser."""

import json
import os
import re
import subprocess

import pytest

from tests.screen.centre import APRIL, Centre
from tests.screen.test_names import hostile_runs

pytestmark = pytest.mark.slow

# The page forbids scripts, so this one looks in from a page around it.
_AROUND = """<iframe src="page.html" width="1110" height="900" onload="
const all = selector => [...this.contentDocument.querySelectorAll(selector)];
document.body.textContent = JSON.stringify({
  foreign: all('script, img, link, iframe').length,
  clipped: all('html, .block').filter(e => e.scrollWidth > e.clientWidth + 1).length,
  drawn: all('rect, circle').filter(e => e.getBoundingClientRect().height > 5).length,
})"></iframe>"""


def look_at(folder):
    (folder / "around.html").write_text(_AROUND)
    argv = [
        *("unshare", "--net", "chromium", "--headless", "--disable-gpu", "--no-first-run"),
        *("--disable-background-networking", "--allow-file-access-from-files", "--dump-dom"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        *(f"--user-data-dir={folder}/profile", (folder / "around.html").as_uri()),
    ]
    shown = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    return json.loads(re.search(r"<body>(.*)</body>", shown, re.S)[1])


@pytest.mark.parametrize(("verb", "shapes"), [("screen", 26), ("compare", 7)])
def test_the_page_is_drawn_whole_and_names_stay_text(laptop, verb, shapes):
    before = laptop.file(Centre().snapshot() + hostile_runs())
    laptop.run("screen", before, "--plan", plan := laptop.folder / "plan.toml")
    after = [Centre(2, APRIL, reprise=True).snapshot(), "--plan", plan] if verb == "compare" else []
    laptop.run(verb, before, *after, "--html", laptop.folder / "page.html")
    seen = look_at(laptop.folder)
    assert (seen["foreign"], seen["clipped"]) == (0, 0)
    assert seen["drawn"] >= shapes
