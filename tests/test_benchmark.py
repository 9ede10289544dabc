"""scripts/benchmark.py, run as a user runs it. Its figures are never asserted."""

import json
import re
import shutil

import pytest


@pytest.fixture
def benchmark(program, checkout, tmp_path):
    return lambda *arguments, status=0: program(
        "python", checkout / "scripts/benchmark.py", *arguments, cwd=tmp_path, status=status
    )


def test_an_unknown_benchmark_is_refused_with_the_names_of_the_others(benchmark):
    assert re.search(r"one of: results, .*release", benchmark("resluts", status=2).stderr)


@pytest.mark.long
def test_each_benchmark_that_the_help_lists_has_a_help_of_its_own(benchmark):
    names = re.findall(r"^  ([a-z-]+) ", benchmark("--help").stdout, re.M)
    assert {"results", "release"} <= set(names)
    for name in names:
        assert f"scripts/benchmark.py {name}" in benchmark(name, "--help").stdout


def checkout_with_program(folder, main):
    """A checkout whose `phys2real` command is the Python program `main`."""
    package = folder / "source/phys2real"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "__main__.py").write_text(main)
    return folder


@pytest.fixture
def compare(program, checkout, tmp_path):
    """Run `release` from a copy of the scripts, between two checkouts whose commands are the given programs."""

    def run(this_main, other_main, *arguments, status=0):
        this = checkout_with_program(tmp_path / "this", this_main)
        other = checkout_with_program(tmp_path / "other", other_main)
        script = shutil.copytree(checkout / "scripts", this / "scripts") / "benchmark.py"
        return program("python", script, "release", other, *arguments, cwd=tmp_path, status=status)

    return run


def test_two_checkouts_take_turns_each_with_its_own_code_and_the_same_options(compare, tmp_path):
    recorder = "import sys; print({!r}, *sys.argv[1:], file=open('calls', 'a'))"
    options = ["--commands", "train-any", "eval", "--rounds", "2", "--json", "--", "--num-envs", "8"]
    done = compare(recorder.format("A"), recorder.format("B"), *options)

    lines = (tmp_path / "calls").read_text().splitlines()
    assert [line[0] for line in lines] == list(("AB" + "AB" + "BA") * 2)  # the first two of a command warm up
    assert all(" train any --no-verify --num-envs 8 --out " in line for line in lines[2:6])
    assert all(" eval any " in line and "--num-envs" not in line for line in lines[6:])
    assert len({line.split()[-1] for line in lines}) == len(lines)
    for timing in json.loads(done.stdout)["timings"]:
        assert timing["ratio"] == pytest.approx(sum(timing["seconds"]["this"]) / sum(timing["seconds"]["other"]))


def test_a_command_that_fails_is_reported_and_not_timed(compare):
    done = compare("", "raise SystemExit('The disk is full.')", status=1)
    assert "other: The disk is full" in done.stderr
    assert not done.stdout


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["release", "nowhere"], "Give a folder with source/phys2real"),
        (["release", "nowhere", "--rounds", "0"], "--rounds must be from 1"),
        (["results", "--tables", "unseen", "--data", "nowhere"], "Give --data"),
        (["results", "--tables", "unsene"], "Choose from: "),
    ],
)
def test_a_measurement_that_would_mean_nothing_is_refused(arguments, remedy, benchmark):
    assert remedy in benchmark(*arguments, status=2).stderr


@pytest.fixture
def write_results(program, checkout, tmp_path):
    """Run `results` from a copy of the scripts in which the tables `paper` and `suite` are the given functions."""

    def run(functions, status):
        scripts = shutil.copytree(checkout / "scripts", tmp_path / "scripts")
        (scripts / "benchmarks/methods.py").write_text(functions)
        page = tmp_path / "results.md"
        page.write_text("Before\n<!-- paper -->\nold\n<!-- /paper -->\n<!-- suite -->\nold\n<!-- /suite -->\nAfter\n")
        options = ["--tables", "paper", "suite", "--page", page]
        done = program("python", scripts / "benchmark.py", "results", *options, cwd=tmp_path, status=status)
        return page.read_text(), done.stderr

    return run


def test_a_measured_table_replaces_the_old_one_and_a_table_that_fails_leaves_its_place_alone(write_results):
    functions = (
        "def paper_table(data, work): return [['Case', 'Success'], ['top', '3 of 4']]\n"
        "def suite_table(data, work): raise OSError('The disk is full.')"
    )
    page, errors = write_results(functions, status=1)
    assert page == (
        "Before\n<!-- paper -->\n| Case | Success |\n|---|---|\n| top | 3 of 4 |\n<!-- /paper -->\n"
        "<!-- suite -->\nold\n<!-- /suite -->\nAfter\n"
    )
    assert "The disk is full" in errors and "unchanged: suite" in errors
