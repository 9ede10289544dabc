"""Every command in the README and in docs/ is run at a tiny budget, or has a reason why it cannot be.

The commands are read from the Markdown. Each runs in a new folder, with the files that it names: a stand-in for those
that are the user's own, and the output of an earlier documented command for the rest. So any one can be run alone:

    PHYS2REAL_LONG_TESTS=1 scripts/test tests/test_documented_commands.py -k "diagnosing and fit"
"""

import functools
import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
import trimesh
from PIL import Image
from rendered_video import FilmSet, Walk, write_video

from phys2real.commands.parsing import parse
from phys2real.objects.folder import load_mesh
from phys2real.runs.run import SHIPPED_RUNS

CHECKOUT = Path(__file__).parents[1]
STORED = CHECKOUT / "tests/released/format-2"
SECONDS_TO_FINISH = 1500


def write_footage(path):
    """A rendered walk around a block on the marker sheet: a video, or with no suffix a folder of photos."""
    block = trimesh.creation.box((0.05, 0.087, 0.03)).apply_translation((0, 0, 0.015))
    walk = Walk(frames=64 if path.suffix else 16, size=(640, 480), distance=0.42, turns=1.0, elevations=(32, 58))
    frames = FilmSet(block).film(walk)
    if path.suffix:
        write_video(path, frames)
        return
    path.mkdir()
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(path / f"{number:03d}.jpg", quality=95)


CANNOT_RUN = {
    r"--robot ADDRESS": "it needs an arm",
    r"^phys2real prior |ANTHROPIC_API_KEY": "it needs an API key",
    r"--nproc-per-node gpu|^scripts/check_gpu": "it needs a GPU",
    r"\bdocker (build|run|compose) |^scripts/check_image": "it needs Docker or buildah",
    r"^(sky|ssh) ": "it needs another machine",
    r"^(uv|source) ": "it installs or activates an environment, and the tests have theirs",
    r"^(scripts/test|\.ci/run)": "it runs the tests",
    r"^python scripts/benchmark\.py": "a benchmark takes minutes, so only its name and options are checked",
}
PLACEHOLDERS = {"RUN": "tblock", "OBJECT": "tblock", "MESH": "mesh.stl", "KG": "0.5"}
STAND_INS = {
    r"objects/my-hammer": CHECKOUT / "usd_assets/hammer",
    r"objects/(mug|[abc])": STORED / "plate",
    r"runs/(tblock|[ab]-\d)": SHIPPED_RUNS / "tblock",
    r"(mesh|triangle)\.stl": CHECKOUT / "usd_assets/tblock/mesh.stl",
    r"my hammer\.obj": lambda path: load_mesh(CHECKOUT / "usd_assets/hammer").export(path),
    r"hammer\.mov|photos": write_footage,
    r"pushes\.csv": STORED / "deployment/trial-001.csv",
    r"prior\.json": lambda path: path.write_text('{"mean": [0.0, 0.04], "sigma": [0.005, 0.014]}'),
    r"task\.toml": CHECKOUT / "source/phys2real/task/task.example.toml",
    r"cell\.toml": CHECKOUT / "source/phys2real/hardware/cell.example.toml",
    r"my_module\.py": lambda path: path.write_text("from examples.methods import push_lines as factory"),
}
"""For each file that is the user's own: what is copied in its place, or a function that writes it."""
USUAL_OUTPUTS = {
    r"^phys2real deploy (\w+) ": r"deployments/\1-1",
    r"^phys2real eval (\w+) ": r"evals/\1-1",
    r"^isaaclab train .*TBlock.*students_cfg": "logs/rsl_rl/phys2real_tblock_students",
    r"^isaaclab train .*TBlock-Franka$": "logs/rsl_rl/phys2real_tblock_teacher",
    r"^isaaclab train .*Any-Franka$": "logs/rsl_rl/phys2real_any_teacher",
    r"^isaaclab train .*Gentle-Push": "logs/rsl_rl/phys2real_gentle_teacher",
}
"""Where a command writes if it has no --out."""
ON_THE_CPU = "--num_envs 4 --device cpu agent.device=cpu"
BUDGETS = {
    r"^phys2real train ": "--num-envs 16 --student-iterations 1 --episodes 1 --no-verify",
    r"^phys2real train (?!.*--from)": "--teacher-iterations 1 --noise-iterations 1",
    r"^phys2real train .*--from": "--finetune-iterations 1",
    r"^phys2real train .*--obstacle-iterations": "--obstacle-iterations 1",
    r"^phys2real eval ": "--episodes 1",
    r"^phys2real eval (?!.*--suite)": "--seconds 2",
    r"^phys2real deploy ": "--trials 1 --seconds 2",
    r"^phys2real imitate ": "--steps 2",
    r"^phys2real scan ": "--frames 14 --steps 100 --work stages",
    r"^isaaclab train ": f"{ON_THE_CPU} --max_iterations 1 agent.num_steps_per_env=4",
    r"^isaaclab play ": ON_THE_CPU,
    r"^isaaclab play .*--video": "--video_length 3",
    r"^python examples/sb3_ppo\.py": "1000",
    r"^tensorboard ": "--port 0",
}
"""Options that are added to each command that matches. Of a repeated option, the last counts."""
BUDGETS_FOR_READERS = {"identify|diagnose|fit": "--seconds 10", "imitate": "--episodes 14 --seconds 20"}
"""Those that are added if one of these commands reads the output, and so needs enough pushes."""
SERVES = r"^(phys2real (demo|view)(?!.*--video)|tensorboard )"
PLAYS = r"^isaaclab play (?!.*--video)"


@dataclass(frozen=True)
class Command:
    page: str
    line: str
    """With its shell variables and placeholders filled in, and its program named as in an activated environment."""

    @functools.cached_property
    def words(self):
        return shlex.split(self.line)

    @functools.cached_property
    def excuse(self):
        """Why it cannot be run here, or None."""
        return next((reason for pattern, reason in CANNOT_RUN.items() if re.search(pattern, self.line)), None)

    @functools.cached_property
    def output(self):
        if "--out" in self.words:
            return self.words[self.words.index("--out") + 1]
        matches = ((re.search(pattern, self.line), path) for pattern, path in USUAL_OUTPUTS.items())
        return next((match.expand(path) for match, path in matches if match), None)

    @functools.cached_property
    def named_paths(self):
        """The files and folders that it may read."""
        if re.search(r"^isaaclab play |--checkpoint latest", self.line):
            return ["logs/rsl_rl/phys2real_tblock_teacher"]
        words = [re.sub(r"^(\w+):\w+$", r"\1.py", word) for word in self.words]
        inputs = [word for before, word in itertools.pairwise(words) if before not in ("--out", "--video")]
        return [*inputs, *(path for word in inputs for path in re.findall(r'(?<=[="])[\w./-]+', word))]


def shell_commands(page):
    """Those of the page's `sh` blocks, and those in its sentences that begin with scripts/run."""
    text = page.read_text()
    blocks = re.findall(r"```sh\n(.*?)```", text, re.S) + re.findall(r"`(scripts/run [a-z][^`]*)`", text)
    for block in blocks:
        variables = {}
        for line in block.replace("\\\n", " ").splitlines():
            for name, value in variables.items():
                line = line.replace(f"${name}", value)
            words = [PLACEHOLDERS.get(word, word) for word in shlex.split(line, comments=True)]
            if len(words) == 1 and (assignment := re.fullmatch(r"(\w+)=(.*)", words[0])):
                variables[assignment[1]] = assignment[2]
            elif words and words != ["export", "PYTHONPATH=$PWD"]:  # `start` sets that
                program = words[0].removeprefix(".venv/bin/").replace("scripts/run", "phys2real")
                yield Command(page.stem, shlex.join([program, *words[1:]]))


def controller_example(page):
    """The page's Python blocks that use a `Controller`, as one program."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    code = "".join(block for block in blocks if re.search(r"^controller = |= controller\.", block, re.M))
    return [Command(page.stem, shlex.join(["python", "-c", code]))] if code else []


PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
COMMANDS = [command for page in PAGES for command in (*shell_commands(page), *controller_example(page))]
RUNNABLE = [command for command in COMMANDS if command.excuse is None]


def stand_in(path):
    """The user's own file or folder that `path` lies in, and its entry in `STAND_INS`; or None."""
    matches = ((re.match(rf"(?:{pattern})(?=/|$)", path), source) for pattern, source in STAND_INS.items())
    return next(((match[0], source) for match, source in matches if match), None)


def makers(command):
    """For each output that a command reads: the last command before it on its page that writes that, or the first."""
    earlier = RUNNABLE[: RUNNABLE.index(command)]
    candidates = [*(each for each in reversed(earlier) if each.page == command.page), *RUNNABLE]
    for path in command.named_paths:
        writers = [each for each in candidates if each.output and f"{path}/".startswith(f"{each.output}/")]
        if writers and not stand_in(path):
            yield writers[0]


def budget(line):
    options = [added for pattern, added in BUDGETS.items() if re.search(pattern, line)]
    for pattern, added in BUDGETS_FOR_READERS.items():
        readers = [each for each in RUNNABLE if re.match(f"phys2real ({pattern}) ", each.line)]
        is_read = any(maker.line == line for reader in readers for maker in makers(reader))
        if is_read and re.match("phys2real (eval|deploy) ", line):
            options.append(added)
    return " ".join(options).split()


def start(words, folder):
    """Start a command in `folder` as a user's shell would. Return its process, and the file that it prints to."""
    program, *arguments = words
    launchers = {"phys2real": [sys.executable, "-m", "phys2real"], "python": [sys.executable]}
    beside_python = Path(sys.executable).with_name(program)
    command = launchers.get(program) or [beside_python if beside_python.exists() else program]
    for argument in arguments:
        pattern = re.sub(r"/DATE$", "/*", argument)
        command += sorted(folder.glob(pattern)) if re.search(r"/\S*\*", pattern) else [argument]
    environment = {name: value for name, value in os.environ.items() if name != "ANTHROPIC_API_KEY"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))
    environment["PYTHONUNBUFFERED"] = "1"
    printed = folder / "printed.txt"
    with printed.open("w") as file:
        options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "start_new_session": True}
        return subprocess.Popen(command, cwd=folder, env=environment, **options), printed


def wait_for(pattern, process, printed):
    deadline = time.monotonic() + SECONDS_TO_FINISH
    while not (found := re.search(pattern, printed.read_text())):
        assert time.monotonic() < deadline, printed.read_text()[-4000:]
        expect_running(process, printed, 0.2)
    return found[0]


def expect_running(process, printed, seconds):
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return
    pytest.fail(f"It ended by itself:\n{printed.read_text()[-4000:]}")


def run(line, folder, options, seconds=SECONDS_TO_FINISH):
    """Run a command to its end, or until it has shown that it works if it has none, and return what it printed."""
    process, printed = start([*shlex.split(line), *options], folder)
    try:
        if re.search(SERVES, line):
            url = wait_for(r"http://(127\.0\.0\.1|localhost):\d+", process, printed)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as page:
                assert b"<html" in page.read().lower() or line.startswith("tensorboard")
            expect_running(process, printed, 2)
            process.terminate()
        if re.search(PLAYS, line):
            wait_for("playback is running", process, printed)
            expect_running(process, printed, 4)
        else:
            status = process.wait(seconds)
            if status and "hf download" in printed.read_text():
                pytest.skip("SAM 2 cannot be downloaded")
            assert status == 0, f"{line}\n{printed.read_text()[-4000:]}"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    text = printed.read_text()
    assert "Traceback" not in text, text[-4000:]
    return text


@pytest.fixture(scope="module")
def carried_out(tmp_path_factory):
    """A function that runs a documented command, once, and returns its folder and what it printed."""

    @functools.cache
    def carry_out(command):
        folder = tmp_path_factory.mktemp("command")
        for name in ("docs", "examples"):
            shutil.copytree(CHECKOUT / name, folder / name)
        linked = "source", "usd_assets"
        for name in linked:
            (folder / name).symlink_to(CHECKOUT / name)
        for maker in makers(command):
            shutil.copytree(carry_out(maker)[0], folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*linked))
        for name, source in dict(filter(None, map(stand_in, command.named_paths))).items():
            (folder / name).parent.mkdir(exist_ok=True)
            if callable(source):
                source(folder / name)
            elif not (folder / name).exists():
                (shutil.copytree if source.is_dir() else shutil.copyfile)(source, folder / name)
        return folder, run(command.line, folder, budget(command.line))

    return carry_out


def cases(commands):
    """One case for each distinct command, named by its page and its words."""
    distinct = {command.line: command for command in reversed(commands)}
    for command in reversed(distinct.values()):
        name = "controller" if command.words[:2] == ["python", "-c"] else command.line.removeprefix("phys2real ")
        marks = [pytest.mark.isaaclab] if starts_isaac_lab(command) else []
        yield pytest.param(command, id=re.sub(r"[^\w.]+", "-", f"{command.page} {name}"), marks=marks)


def starts_isaac_lab(command):
    return command.excuse is None and ("isaaclab" in command.words or any(map(starts_isaac_lab, makers(command))))


def test_each_documented_command_is_spelt_as_its_program_takes_it():
    """This holds for those that cannot be run here too."""
    assert len({command.page for command in RUNNABLE}) > len(PAGES) / 2
    for words in dict.fromkeys(tuple(command.words) for command in COMMANDS):
        if words[0] == "phys2real":
            parse([word.strip("[]") for word in words[1:]])


def test_each_link_of_the_manual_leads_to_a_file_and_a_heading():
    for page in [*PAGES, CHECKOUT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page.name, target, anchor)


def test_each_page_that_the_code_names_exists():
    for folder in ("source", "tasks", "scripts", "docker", "examples"):
        for path in (CHECKOUT / folder).rglob("*"):
            if path.is_file() and path.suffix in ("", ".py", ".toml", ".yaml", ".jinja", ".sh"):
                for page in re.findall(r"\bdocs/[\w-]+\.md", path.read_text()):
                    assert (CHECKOUT / page).exists(), (path, page)


@pytest.mark.long
def test_each_documented_benchmark_has_the_options_that_it_is_given(program):
    for words in {tuple(command.words) for command in COMMANDS if "scripts/benchmark.py" in command.words}:
        listed = re.findall(r"--[\w-]+", program(*words[:3], "--help", cwd=CHECKOUT).stdout)
        assert {word for word in words if word.startswith("--")} <= set(listed), words


@pytest.mark.long
@pytest.mark.parametrize("command", list(cases(RUNNABLE)))
def test_a_documented_command_runs(command, carried_out):
    _, printed = carried_out(command)
    if command.line.startswith("phys2real deploy ") and not re.search("--fault|--plant|--dry-run", command.line):
        assert re.search(r"^1 +(succeeded|ran out of time|ended off the goal) ", printed, re.M), printed


@pytest.mark.long
@pytest.mark.parametrize(("program", "label"), [("fit", "Next step"), ("eval", "Replay")])
def test_the_command_that_a_command_prints_runs(program, label, carried_out):
    folder, printed = carried_out(next(each for each in RUNNABLE if each.line.startswith(f"phys2real {program} ")))
    (line,) = re.findall(rf"^{label}: (phys2real .*)$", printed, re.M)
    run(line, folder, budget(line))


@pytest.mark.long
def test_the_first_command_of_the_readme_neither_aborts_nor_hangs_in_100_runs(tmp_path, monkeypatch):
    """It has enough environments for the estimators to share them among threads, and time for a first push."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    small = ["--methods", "filter", "fused", "--episodes", "17", "--seconds", "2"]
    for seed in range(100):
        run(COMMANDS[0].line, tmp_path, [*small, "--seed", str(seed)], seconds=300)
        shutil.rmtree(tmp_path / "evals")
