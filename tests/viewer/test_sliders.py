"""The pages' sliders, when a user moves one just as the page is about to."""

import pytest

from phys2real.viewer.serving import LOOPBACK, Address, serving
from phys2real.viewer.side_panel import Inputs


@pytest.fixture
def slider():
    with serving(Address(LOOPBACK, 0), "test") as server:
        yield server.gui.add_slider("y", -1.0, 1.0, 0.1, 0.0)


def test_the_page_does_not_overwrite_an_entry_that_it_has_yet_to_take(slider):
    inputs = Inputs(slider)
    slider.value = 0.1
    assert inputs.entered() == [0.1]
    slider.value = 0.4  # the drag goes on while the page plans a route for 0.1
    inputs.show(0.1)
    assert slider.value == 0.4 and inputs.entered() == [0.4]


def test_what_the_page_shows_is_not_taken_for_an_entry(slider):
    inputs = Inputs(slider)
    slider.value = 0.9
    inputs.entered()
    inputs.show(0.6)
    assert slider.value == 0.6 and inputs.entered() is None
