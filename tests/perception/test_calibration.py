"""The fit, on touches made from planted frames; and tags, in real photos and in rendered ones."""

import http.server
import itertools
import math
import threading
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
from scipy.spatial.transform import Rotation

from phys2real import InputError, Phys2RealError
from phys2real.geometry.poses import pose_error
from phys2real.geometry.transforms import UPRIGHT, planar_transform, transform
from phys2real.hardware.calibration import TouchGuide, places
from phys2real.hardware.simulated_cell.setups import touch_setup
from phys2real.objects.pusher import Pusher
from phys2real.perception.calibration.locator import Locator
from phys2real.perception.calibration.touches import Touch, fit_touches, touch_spots
from phys2real.perception.cell_layout import TagSettings
from phys2real.perception.frames import Lens
from phys2real.perception.trackers.apriltag import TagTracker, find_tags
from phys2real.perception.trackers.interface import Detection

TAG = TagSettings(tag=3, size=0.05, camera=0, intrinsics=(920.0, 915.0, 645.0, 352.0))
LENS = Lens(TAG.intrinsics)
# In front of the table and above it, looking back and down.
ROBOT_FROM_CAMERA = transform((1.0, 0.03, 0.85), Rotation.from_euler("ZX", (92, -150), degrees=True))
OBJECT_FROM_TAG = planar_transform((0.01, 0.06, 0.4), 0.04)


def make_touches(cell, obj, random, sight):
    spots, touches = touch_spots(obj, cell.pusher.radius), []
    for pose, spot in itertools.product(places(cell, obj).values(), spots):
        staging = touch_setup(cell, obj, pose, spot, random)
        assert cell.workspace.contains(*staging.tip[:2], 0.06)
        touches.append(Touch(transform(staging.tip, UPRIGHT), sight(planar_transform(staging.pose, 0.0))))
    return touches, np.tile(spots, (4, 1))


def rigid(robot_from_tracker, object_from_marker):
    return lambda body: Detection(np.linalg.inv(robot_from_tracker) @ body @ object_from_marker)


def worst_error(fit, sight, random):
    locator = Locator(fit.robot_from_tracker, fit.object_from_marker, fit.table_plane.height)
    poses = random.uniform((0.42, -0.3, -math.pi), (0.65, 0.3, math.pi), size=(12, 3))
    placements = [locator.place(sight(planar_transform(pose, 0.0))) for pose in poses]
    assert all(placement.is_plausible for placement in placements)
    distance, angle = np.max([pose_error(p.pose, pose) for p, pose in zip(placements, poses, strict=True)], axis=0)
    return distance, math.degrees(angle)


def render(robot_from_object, random):
    """The tag as OpenCV draws it, seen through a pinhole."""
    print_ = cv2.aruco.generateImageMarker(cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_APRILTAG_36h11), 3, 160)
    print_ = np.pad(print_[::-1, ::-1], 40, constant_values=255)  # OpenCV draws it upside down
    tag_from_print = np.array([[1, 0, -119.5], [0, -1, 119.5], [0, 0, 160 / TAG.size]])
    fx, fy, cx, cy = TAG.intrinsics
    camera_from_tag = np.linalg.inv(ROBOT_FROM_CAMERA) @ robot_from_object @ OBJECT_FROM_TAG
    twice_as_fine = np.array([[2 * fx, 0, 2 * cx + 0.5], [0, 2 * fy, 2 * cy + 0.5], [0, 0, 1]])
    homography = twice_as_fine @ camera_from_tag[:3, [0, 1, 3]] @ tag_from_print
    fine = cv2.warpPerspective(print_, homography, (2560, 1440), borderValue=150)
    return (
        0.9 * cv2.resize(fine, (1280, 720), interpolation=cv2.INTER_AREA) + random.integers(0, 4, (720, 1280))
    ).astype(np.uint8)


@pytest.mark.parametrize("seed", range(5))
def test_any_planted_frames_are_recovered_whichever_axis_is_up(cell, obj, seed):
    random = np.random.default_rng(seed)
    tracker = transform(random.uniform(-2, 2, 3), Rotation.random(rng=random))
    sight = rigid(tracker, transform((*random.uniform(-0.05, 0.05, 2), 0.07), Rotation.random(rng=random)))
    fit = fit_touches(*make_touches(cell, obj, random, sight), obj, cell.pusher)
    distance, degrees = worst_error(fit, sight, random)
    assert fit.is_good
    assert (distance <= 0.002, degrees <= 0.5) == (True, True)


def test_a_rod_that_leans_into_the_object_is_allowed_for(cell, tblock):
    random, sight = np.random.default_rng(0), rigid(np.eye(4), transform((0, 0, 0.04)))
    touches, spots = make_touches(cell, tblock, random, sight)
    upright = fit_touches(touches, spots, tblock, cell.pusher)
    leaning = []
    for touch in touches:
        # Tip the rod about the point where it meets the object's top edge.
        tip, body = touch.robot_from_tip[:3, 3], touch.detection.tracker_from_marker
        local = (np.linalg.inv(body) @ (*tip, 1))[:2]
        outline = shapely.Polygon(tblock.outline).exterior
        nearest = np.array(outline.interpolate(outline.project(shapely.Point(local))).coords[0])
        outward = body[:3, :2] @ (local - nearest) / np.linalg.norm(local - nearest)
        turn = Rotation.from_rotvec(0.1 * np.cross(outward, (0, 0, 1)))
        leaning.append(replace(touch, robot_from_tip=transform(tip + 0.004 * outward + (0, 0, 0.001), turn * UPRIGHT)))
    fit = fit_touches(leaning, spots, tblock, cell.pusher)
    assert fit.gaps == pytest.approx(upright.gaps, abs=2e-4)
    assert fit.table_plane.height == pytest.approx(upright.table_plane.height, abs=1e-4)


def replay(touches):
    """Stands in for `Arm.measure`, with touches that were made beforehand."""
    return iter(touches).__next__


def test_a_bad_touch_is_named_and_repeated_and_a_fit_that_stays_poor_is_refused(cell, tblock, capsys, monkeypatch):
    monkeypatch.setattr("phys2real.hardware.calibration.ask", lambda question: "")
    random, sight = np.random.default_rng(1), rigid(transform((1, 1, 0)), transform((0, 0, 0.04)))
    good = make_touches(cell, tblock, random, sight)[0]
    centre = good[6].detection.tracker_from_marker[:3, 3] + (1, 1, -0.04)
    away = transform(0.15 * (good[6].robot_from_tip[:3, 3] - centre))
    bad = replace(good[6], robot_from_tip=away @ good[6].robot_from_tip)
    assert TouchGuide(cell, tblock, replay([*good[:6], bad, *good[7:], good[6]])).calibrate().is_good
    assert "worst touch is spot 3, far left" in capsys.readouterr().err
    with pytest.raises(Phys2RealError, match=r"fit is poor.*Nothing was saved"):
        TouchGuide(cell, tblock, replay([*good[:6], bad, *good[7:], *[bad] * 4])).calibrate()


def test_a_bump_that_the_rod_would_scrape_is_refused_unless_the_clearance_allows_for_it(cell, tblock, monkeypatch):
    monkeypatch.setattr("phys2real.hardware.calibration.ask", lambda question: "")
    touches = make_touches(cell, tblock, np.random.default_rng(1), rigid(np.eye(4), transform((0, 0, 0.04))))[0]
    level = touches[6]
    touches[6] = replace(level, robot_from_tip=transform((0, 0, 0.0035)) @ level.robot_from_tip)
    with pytest.raises(Phys2RealError, match=r"spot 3, far left.*bump.*Nothing was saved"):
        TouchGuide(cell, tblock, replay(touches + 4 * [touches[6]])).calibrate()
    assert TouchGuide(cell, tblock, replay([*touches, level])).calibrate().table_errors.max() < 0.001  # it only hovered
    assert TouchGuide(cell.model_copy(update={"clearance": 0.006}), tblock, replay(touches)).calibrate().is_good


def test_a_wrong_rod_millimetres_and_an_object_left_in_one_place_do_not_pass(cell, tblock):
    touches, spots = make_touches(cell, tblock, np.random.default_rng(2), rigid(np.eye(4), np.eye(4)))
    assert not fit_touches(touches, spots, tblock, Pusher(radius=0.006)).is_good
    scale = np.ones((4, 4))
    scale[:3, 3] = 1000
    in_mm = [replace(touch, detection=Detection(touch.detection.tracker_from_marker * scale)) for touch in touches]
    for bad in (in_mm, touches[:4] * 4):
        with pytest.raises(InputError, match=r"four corners.*metres"):
            fit_touches(bad, spots, tblock, cell.pusher)


@pytest.mark.parametrize("degrees", [-60, -30, 0, 30, 60])
def test_real_photos_give_their_tags_angle(real_data, degrees):
    """Photos by Xiaohan Wang (BSD-2-Clause) of an upright tag on a turntable, from a camera that is pitched down."""
    lens, settings = Lens((329.873, 332.946, 528.0, 396.0)), TAG.model_copy(update={"tag": 76, "size": 0.065})
    picture = cv2.imread(str(real_data / f"tags/test_image_rotation_{degrees}.png"), cv2.IMREAD_GRAYSCALE)
    _, turn, _ = Rotation.from_matrix(
        find_tags(picture, lens, settings)[settings.tag].tracker_from_marker[:3, :3]
    ).as_euler("XYZ")
    assert math.degrees(turn) == pytest.approx(degrees, abs=5)
    assert find_tags(picture, lens, TAG)[TAG.tag].tracker_from_marker is None


def test_a_camera_is_calibrated_and_then_locates_the_object_on_the_table_plane(cell, tblock):
    random = np.random.default_rng(0)

    def sight(body):
        return find_tags(render(body, random), LENS, TAG)[TAG.tag]

    fit = fit_touches(*make_touches(cell, tblock, random, sight), tblock, cell.pusher)
    distance, degrees = worst_error(fit, sight, random)
    assert fit.is_good
    assert (distance <= 0.002, degrees <= 1.0) == (True, True)
    locator = Locator(fit.robot_from_tracker, fit.object_from_marker, fit.table_plane.height)
    assert not locator.place(sight(planar_transform((0.5, 0.0, 0.0), 0.15))).is_plausible


def test_a_live_camera_gives_detections(monkeypatch):
    random, searches = np.random.default_rng(0), threading.Semaphore(0)
    jpegs = [cv2.imencode(".jpg", render(planar_transform((0.5, 0, 0), 0), random))[1].tobytes() for _ in range(2)]

    class Stream(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=picture")
            self.end_headers()
            with pytest.raises(ConnectionError):
                for jpeg in itertools.cycle(jpegs):
                    head = f"--picture\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                    self.wfile.write(head.encode() + jpeg + b"\r\n")

    def counted_search(*arguments):
        searches.release()
        return find_tags(*arguments)

    monkeypatch.setattr("phys2real.perception.trackers.apriltag.find_tags", counted_search)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Stream) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = TAG.model_copy(update={"camera": f"http://127.0.0.1:{server.server_port}/stream"})
        with pytest.raises(InputError, match="gives 1280 x 720 pixels"):
            TagTracker(settings.model_copy(update={"resolution": (640, 480)}), ["block"])
        tracker = TagTracker(settings, ["block"])
        assert all(searches.acquire(timeout=60) for _ in range(2))  # the first has ended once the second begins
        detection = tracker.poll()["block"]
        assert (ROBOT_FROM_CAMERA @ detection.tracker_from_marker)[:3, 3] == pytest.approx(
            (0.51, 0.06, 0.04), abs=0.015
        )
        tracker.close()
        server.shutdown()


def test_a_missing_camera_and_a_recording_are_refused(tmp_path):
    (tmp_path / "old.mp4").touch()
    for camera, complaint in ((tmp_path / "video9", "no picture"), (tmp_path / "old.mp4", "recording")):
        with pytest.raises(InputError, match=complaint):
            TagTracker(TAG.model_copy(update={"camera": str(camera)}), ["block"])
    with pytest.raises(InputError, match="Cannot start a RealSense"):
        TagTracker(TagSettings(tag=0, size=0.05, camera="realsense", resolution=(7, 7)), ["block"])
