import pytest


@pytest.fixture(scope="module")
def without_pictures():
    """Leave object.png empty. Drawing it is a large part of importing a simple mesh, which some tests do often."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("phys2real.objects.folder.to_png", lambda figure: b"")
        yield
