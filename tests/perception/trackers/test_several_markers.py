"""Several markers: their numbers in the cell file, their calibration files, and the UDP and AprilTag trackers."""

import json
import socket
from contextlib import closing

import cv2
import numpy as np
import pytest

from phys2real import InputError
from phys2real.core.files import write_record
from phys2real.geometry.transforms import transform
from phys2real.hardware.cell import EXAMPLE_CELL, read_cell
from phys2real.objects.model import load_object
from phys2real.perception.calibration.file import make_calibration, marker_calibration_file, read_calibrations
from phys2real.perception.cell_layout import TagSettings, UdpSettings
from phys2real.perception.frames import Lens
from phys2real.perception.trackers import open_tracker
from phys2real.perception.trackers.apriltag import find_tags

LEVEL = {"quaternion": [0, 0, 0, 1]}
UDP = 'kind = "udp"\naddress = "127.0.0.1"   # of this machine, to listen on\nport = 5005\n'
MOTIVE = 'kind = "optitrack"\nserver = "127.0.0.1"\n'


@pytest.fixture
def cell_with(tmp_path):
    def read(tracker):
        assert UDP in EXAMPLE_CELL.read_text()
        (tmp_path / "cell.toml").write_text(EXAMPLE_CELL.read_text().replace(UDP, tracker))
        return read_cell(tmp_path / "cell.toml")

    return read


def test_each_marker_counts_its_own_frames_and_a_strangers_is_passed_over(free_port):
    settings = UdpSettings(port=free_port, ids={"mug": 3, "box": 4, "tin": 5})
    with closing(open_tracker(settings, ["Mug", "box"])) as tracker, socket.socket(type=socket.SOCK_DGRAM) as sender:

        def poll(*messages):
            for message in messages:
                sender.sendto(json.dumps(LEVEL | message).encode(), ("127.0.0.1", free_port))
            seen = tracker.poll().items()
            return {
                name: None if each.tracker_from_marker is None else each.tracker_from_marker[0, 3]
                for name, each in seen
            }

        def at(number, frame, x):
            return {"id": number, "frame": frame, "position": None if x is None else [x, 0, 0]}

        assert poll(at(3, 900, 0.1), at(4, 1, 0.2), at(5, 1, 0.3), at(6, 1, 0.4)) == {"Mug": 0.1, "box": 0.2}
        assert poll(at(3, 900, 0.5), at(4, 2, None)) == {"box": None}
        assert poll({"frame": 1000, "position": [0.6, 0, 0]}) == {}
        assert '"id": 4' in tracker.hint("box") and "id: Field required" in tracker.hint("box")


def test_a_cell_with_one_marker_ignores_any_id(udp):
    tracker, send = udp
    send(frame=1, position=[0.5, 0, 0], id="my own label", **LEVEL)
    assert tracker.poll()["block"].tracker_from_marker[0, 3] == 0.5


def test_each_tag_in_one_picture_is_found_at_its_own_place_unless_it_is_printed_twice():
    picture = np.full((300, 800), 255, np.uint8)
    family = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_APRILTAG_36h11)
    for column, number in ((60, 7), (260, 2), (460, 9), (660, 9)):
        picture[110:190, column : column + 80] = cv2.aruco.generateImageMarker(family, number, 80)
    ids = {"a": 2, "b": 7, "c": 9, "d": 11}
    settings = TagSettings(ids=ids, size=0.08, camera=0, intrinsics=(1000, 1000, 399.5, 149.5))
    found = find_tags(picture, Lens(settings.intrinsics), settings)
    assert found[7].tracker_from_marker[:3, 3] == pytest.approx((-0.3, 0, 1), abs=0.01)  # a pixel is 1 mm
    assert found[2].tracker_from_marker[:3, 3] == pytest.approx((-0.1, 0, 1), abs=0.01)
    assert found[9].tracker_from_marker is found[11].tracker_from_marker is None


@pytest.mark.parametrize(
    ("tracker", "complaint"),
    [
        (UDP + "ids = { mug = 1, box = 1 }\n", "a number of its own"),
        (UDP + "ids = { mug = -1 }\n", "ids.mug"),
        (UDP + "ids = [1, 2]\n", "ids"),
        (MOTIVE, "either body"),
        (MOTIVE + "body = 1\nids = { mug = 2 }\n", "either body"),
        ('kind = "apriltag"\nsize = 0.05\ncamera = "realsense"\n', "either tag"),
    ],
)
def test_numbers_that_do_not_say_which_marker_is_whose_are_refused(cell_with, tracker, complaint):
    with pytest.raises(InputError, match=complaint):
        cell_with(tracker)


@pytest.mark.parametrize(
    ("tracker", "names", "complaint"),
    [
        (MOTIVE + "body = 1\n", ["mug", "box"], 'give ids = { "mug" = 1, "box" = 2 }'),
        (MOTIVE + "ids = { Mug = 1 }\n", ["mug", "box"], "none for 'box'"),
        (MOTIVE + "ids = { Mug = 1 }\n", ["mug", "MUG"], "none for 'MUG'"),
    ],
)
def test_an_object_without_a_marker_of_its_own_is_refused(cell_with, tracker, names, complaint):
    with pytest.raises(InputError, match=complaint):
        open_tracker(cell_with(tracker).tracker, names)


def test_each_object_gets_its_own_calibration_and_one_alone_may_keep_the_plain_file(cell_with, tblock, tmp_path):
    cell = cell_with(UDP + 'ids = { tblock = 1, "my/hammer" = 2 }\n')
    objects = {"tblock": tblock, "my/hammer": load_object("hammer")}
    path = tmp_path / "calibration.json"

    def calibrate(file, name, height):
        write_record(file, make_calibration(cell, objects[name], np.eye(4), transform((0, 0, height))))

    def marker_heights(*names):
        found = read_calibrations(path, cell, {name: objects[name] for name in names}, simulated=False)
        return [found[name].object_from_marker[2][3] for name in names]

    calibrate(path, "tblock", 0.01)
    assert marker_heights("tblock") == [0.01]
    with pytest.raises(InputError, match=r"no calibration at .*calibration-tblock\.json"):
        marker_heights(*objects)
    calibrate(tmp_path / "calibration-tblock.json", "tblock", 0.02)
    assert marker_calibration_file(path, "my/hammer").parent == tmp_path
    calibrate(marker_calibration_file(path, "My/Hammer"), "my/hammer", 0.03)
    assert marker_heights(*objects) == [0.02, 0.03]
