import io
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from PIL import Image

import phys2real
from phys2real.objects.folder import write_prism_folder
from phys2real.viewer.demo_table import LETTERS_TASK

NAME = "<img src=x onerror=alert(1)> **T**"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="session")
def evaluated(tmp_path_factory, tblock):
    """A short evaluation of an object with an awkward name, in which `dr` and `vlm` run out of time."""
    folder = tmp_path_factory.mktemp("evaluated")
    (folder / "object").mkdir()
    write_prism_folder(folder / "object", tblock.model_copy(update={"name": NAME, "scenarios": ()}))
    options = {"methods": ["vlm", "dr"], "episodes": 4, "seconds": 9.6, "out": folder / "out"}
    return phys2real.evaluate("any", object=folder / "object", **options)


@pytest.fixture(scope="session")
def write_table(tmp_path_factory):
    """Write a task file with these other `keys`. Each object is given as name=(a letter, the rest of its keys)."""

    def write(keys="", **objects):
        path = tmp_path_factory.mktemp("table") / "task.toml"
        sections = [
            f'[[objects]]\nname = "{name}"\nobject = "{LETTERS_TASK.parent / letter}"\n{rest}\n'
            for name, (letter, rest) in objects.items()
        ]
        path.write_text("\n".join([keys, *sections]))
        return path

    return write


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if program is None:
        pytest.skip("there is no Chromium; see docs/development.md")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, "--enable-unsafe-swiftshader"])


# Without a GPU, drawing the scene takes every core. So the page draws one frame each time that a test looks.
DRAW_ON_REQUEST = """
const context = WebGL2RenderingContext.prototype;
for (const name of ["drawArrays", "drawElements", "drawArraysInstanced", "drawElementsInstanced", "clear"]) {
    const draw = context[name];
    context[name] = function (...values) {
        const count = values[name == "drawArrays" ? 2 : 1];
        const isLighting = count <= 36 && this.getParameter(this.FRAMEBUFFER_BINDING);  // it is drawn only once
        window.hasDrawn ||= window.isLookedAt;
        if (window.isLookedAt || isLighting) draw.apply(this, values);
    };
}
window.requestAnimationFrame = (callback) => setTimeout(() => {
    callback(performance.now());
    if (window.hasDrawn) window.isLookedAt = window.hasDrawn = false;
}, 100);
window.cancelAnimationFrame = clearTimeout.bind(window);
"""
KEEP_STATUSES = """
window.statuses = new Set();
const keep = () => statuses.add(document.getElementById("status")?.textContent ?? "");
new MutationObserver(keep).observe(document, { childList: true, subtree: true });
"""
LAPTOP = {"width": 1366, "height": 768}
SCENE = {"x": 0, "y": 0, "width": 1040, "height": 768}


class Tab:
    """A page at a laptop's size, which may fetch nothing but its own server's files."""

    def __init__(self, browser, url):
        self.page = browser.new_page(viewport=LAPTOP)
        self.page.set_default_timeout(120_000)
        self.trouble = []
        self.page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/])"), self._refuse)
        self.page.on("dialog", lambda dialog: self.trouble.append(dialog.message))
        self.page.on("pageerror", lambda error: self.trouble.append(error.message))
        self.page.add_init_script(DRAW_ON_REQUEST + KEEP_STATUSES)
        self.page.goto(f"{url}?fixedDpr=0.4")  # few pixels, as they are drawn without a GPU
        self.page.add_style_tag(content=".mantine-Notification-root { display: none }")  # viser's warning of that

    def _refuse(self, route):
        self.trouble.append(route.request.url)
        route.abort()

    def text(self, pattern, name="status"):
        """Wait for a part of the panel to match, and return the match."""
        texts = self.page.locator(f"#{name}").all_text_contents
        return self.wait_until(lambda: re.search(pattern, "".join(texts())), lambda: f"{pattern} in {texts()}")

    def statuses(self):
        """Every status that the page has shown, however briefly, a line each."""
        return "\n".join(self.page.evaluate("[...statuses]"))

    def control(self, label):
        row = self.page.locator(f'xpath=//label[normalize-space()="{label}"]/ancestor::div[.//input][1]')
        return row.locator("input:not([type=hidden])").last

    def enter(self, label, value, then="Enter", delay=60):
        """Replace what a number box holds, key by key as a person does, `delay` [ms] apart."""
        self.control(label).click()
        self.page.keyboard.press("Control+a")
        self.page.keyboard.type(str(value), delay=delay)
        if then:
            self.page.keyboard.press(then)

    def number(self, label):
        return float(self.control(label).input_value())

    def wait_until(self, is_met, describe=lambda: "", tries=300):
        for _ in range(tries):
            if result := is_met():
                return result
            self.page.wait_for_timeout(200)
        raise AssertionError(f"it never came about: {describe()}")

    def choose(self, label, option):
        """Pick the option that begins with this word."""
        self.control(label).click()
        self.page.get_by_role("option", name=re.compile(rf"^{re.escape(option)}(?!\w)")).click()

    def click(self, button):
        self.page.get_by_role("button", name=button).click()

    def is_in_sight(self, name):
        """Whether the top and the bottom of a part of the page are both in the window, with nothing over them."""
        return self.page.evaluate(
            """(name) => {
                const part = document.getElementById(name), { left, top, bottom } = part.getBoundingClientRect();
                return [top + 9, bottom - 9].every((y) => part.contains(document.elementFromPoint(left + 30, y)));
            }""",
            name,
        )

    def wait_for_picture(self, is_right, tries=12):
        """Until `is_right` holds for the scene's red, green and blue, each (rows, columns). Panels are left out."""
        only_scene = "body * { visibility: hidden } canvas { visibility: visible }"
        for _ in range(tries):
            self.page.wait_for_timeout(500)
            self.page.evaluate("window.isLookedAt = true")
            self.page.wait_for_function("!window.isLookedAt", polling=100)
            picture = Image.open(io.BytesIO(self.page.screenshot(clip=SCENE, style=only_scene))).convert("RGB")
            if is_right(*np.moveaxis(np.asarray(picture).astype(int), -1, 0)):
                return
        raise AssertionError("the scene never looked as it should")

    def wait_for_colours(self, columns=(0, SCENE["width"])):
        """Until the scene shows the green goal, and the orange object with its middle between these columns."""

        def is_right(red, green, blue):
            is_object = (red > green + 35) & (green > blue + 35)
            is_drawn = is_object.sum() > 50 and np.sum((green > red + 30) & (green > blue)) > 10
            return is_drawn and columns[0] < np.nonzero(is_object)[1].mean() < columns[1]

        self.wait_for_picture(is_right, tries=30)


def _open_tabs(browser):
    tabs = []
    yield lambda url: tabs.append(Tab(browser, url)) or tabs[-1]
    for each in tabs:
        each.page.close()
        assert each.trouble == []


tab = pytest.fixture(_open_tabs, name="tab")
lasting_tab = pytest.fixture(_open_tabs, name="lasting_tab", scope="module")


@pytest.fixture(scope="session")
def served():
    """Run a command until it names its page. Unless it ends by itself, Ctrl-C must end it and all that it started."""

    @contextmanager
    def serve(*arguments, cwd=None, status=0, stdout=None):
        command = [sys.executable, "-m", "phys2real", *map(str, arguments)]
        default_ctrl_c = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
        with subprocess.Popen(
            command, cwd=cwd, stdout=stdout, stderr=subprocess.PIPE, text=True, preexec_fn=default_ctrl_c
        ) as process:
            try:
                process.said = next(line for line in process.stderr if "Open http" in line)
                process.url = re.search(r"http://\S+", process.said)[0]
                children = psutil.Process(process.pid).children(recursive=True)
                yield process
                if process.poll() is None:
                    children = psutil.Process(process.pid).children(recursive=True)
                    os.kill(process.pid, signal.SIGINT)
                assert "Traceback" not in process.stderr.read() and process.wait() == status
                assert not psutil.wait_procs(children, timeout=15)[1]
            finally:
                process.kill()

    return serve
