import pytest


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def brief(tiny, tmp_path_factory):
    """The options of `tiny`, with final-evaluation trials of one second."""
    task = tmp_path_factory.mktemp("task") / "brief.toml"
    task.write_text("trial.seconds = 1")
    return [*tiny, "--task", str(task)]
