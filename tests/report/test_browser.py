"""The page in real Chromium."""

import json
import re
import shutil
import subprocess
from html import unescape

import pytest

from tests.report.results import fifty_arms, full_arm, hostile, report

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed"),
]

RESULTS = {
    "usual": lambda: report(
        full_arm("none", 0.8, 0.9), full_arm("central-dp", 0.52, 0.8, decides=True)
    ),
    "fifty": fifty_arms,
    "hostile": hostile,
    "long": lambda: report(full_arm("W" * 200, 0.8, 0.9, name="W" * 200, decides=True)),
}
SCREENS = {"phone": (360, 740), "desktop": (1280, 800)}

# The report may run no script, so another page frames it at each size and measures it.
PROBE = """<!doctype html>%s<pre id="found"></pre><script>
onload = () => {
  const measures = [...document.querySelectorAll("iframe")].map(frame => {
    const view = frame.contentWindow, page = view.document, root = page.documentElement;
    const bottom = selector => page.querySelector(selector).getBoundingClientRect().bottom;
    const folded = {
      advice: bottom(".advice p"), leak: bottom(".worst p"), grid: bottom(".answers"),
      height: root.scrollHeight,
    };
    page.querySelectorAll("details").forEach(each => each.open = true);
    const strays = [...page.querySelectorAll(".chart text")].slice(0, 2000).filter(text => {
      const own = text.getBoundingClientRect();
      const frame = text.ownerSVGElement.getBoundingClientRect();
      return own.left < frame.left - 2 || own.right > frame.right + 2 || own.top < frame.top - 2;
    });
    return [frame.name, {
      ...folded,
      overflow: root.scrollWidth - root.clientWidth,
      requests: view.performance.getEntriesByType("resource").map(entry => entry.name),
      planted: page.querySelectorAll("script, img").length,
      strays: strays.map(text => text.textContent),
    }];
  });
  found.textContent = JSON.stringify(Object.fromEntries(measures));
};
</script>"""


def browse(folder, *arguments):
    quiet = ("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND")
    flags = ("--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={folder / 'profile'}")
    command = [BROWSER, *flags, *quiet, "--allow-file-access-from-files", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    for name, make in RESULTS.items():
        make().write(folder / name)
    return folder


@pytest.fixture(scope="module")
def measured(folder):
    frames = "".join(
        f'<iframe name="{name} {screen}" src="{name}/report.html" width={w} height={h}></iframe>'
        for name in RESULTS
        for screen, (w, h) in SCREENS.items()
    )
    (folder / "probe.html").write_text(PROBE % frames)
    dom = browse(folder, "--dump-dom", (folder / "probe.html").as_uri())
    return json.loads(unescape(re.search(r'<pre id="found">(.*?)</pre>', dom, re.DOTALL)[1]))


@pytest.mark.parametrize("screen", SCREENS)
@pytest.mark.parametrize("name", RESULTS)
def test_the_page_fits_its_screen_and_loads_nothing(measured, name, screen):
    found = measured[f"{name} {screen}"]
    assert (found["overflow"], found["requests"], found["planted"]) == (0, [], 0)


@pytest.mark.parametrize("name", ["usual", "fifty"])
def test_the_first_screen_holds_what_a_decision_needs(measured, name):
    desktop, phone = measured[f"{name} desktop"], measured[f"{name} phone"]
    assert max(desktop["advice"], desktop["leak"]) < SCREENS["desktop"][1]
    assert phone["grid"] < SCREENS["phone"][1]


@pytest.mark.parametrize("name", ["usual", "fifty", "hostile"])
def test_no_label_is_cut_off_a_chart(measured, name):
    assert measured[f"{name} phone"]["strays"] == []


def test_fifty_arms_do_not_make_a_page_fifty_times_as_long(measured):
    assert measured["fifty desktop"]["height"] < 3 * measured["usual desktop"]["height"]


def test_the_first_screen_prints_on_one_page(folder):
    page = (folder / "usual/report.html").read_text().partition('<section id="officer"')[0]
    (folder / "first.html").write_text(page)
    browse(folder, f"--print-to-pdf={folder / 'first.pdf'}", (folder / "first.html").as_uri())
    assert len(re.findall(rb"/Type\s*/Page\b", (folder / "first.pdf").read_bytes())) == 1


def test_it_prints_on_a_few_pages(folder):
    browse(folder, f"--print-to-pdf={folder / 'a.pdf'}", (folder / "usual/report.html").as_uri())
    pages = len(re.findall(rb"/Type\s*/Page\b", (folder / "a.pdf").read_bytes()))
    assert 2 <= pages <= 10
