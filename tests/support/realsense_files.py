"""Writing RealSense recordings with the SDK's own recorder."""

import numpy as np
import pyrealsense2 as realsense


def add_stream(device, frame, kind, pixel_format, size, uid):
    lens = realsense.intrinsics()
    lens.height, lens.width = frame.depth.shape
    lens.fx, lens.fy, lens.ppx, lens.ppy = frame.intrinsics
    stream = realsense.video_stream()
    stream.type, stream.fmt, stream.bpp, stream.fps, stream.uid = kind, pixel_format, size, 30, uid
    stream.width, stream.height, stream.intrinsics = lens.width, lens.height, lens
    sensor = device.add_sensor(kind.name)
    return sensor, sensor.add_video_stream(stream, True)


def record_with_the_sdk(path, frames):
    """Play the frames through a software device of the RealSense SDK, whose own recorder writes the file."""
    device = realsense.software_device()
    depth = add_stream(device, frames[0], realsense.stream.depth, realsense.format.z16, 2, 0)
    colour = add_stream(device, frames[0], realsense.stream.color, realsense.format.bgr8, 3, 1)
    depth[0].add_read_only_option(realsense.option.depth_units, 0.0005)
    same_place = realsense.extrinsics()
    same_place.rotation, same_place.translation = np.eye(3).ravel().tolist(), [0.0, 0.0, 0.0]
    depth[1].register_extrinsics_to(colour[1], same_place)
    recorder = realsense.recorder(str(path), device)
    queues = realsense.frame_queue(10), realsense.frame_queue(10)
    for (sensor, profile), queue in zip((depth, colour), queues, strict=True):
        sensor.open(profile)
        sensor.start(queue)
    for number, frame in enumerate(frames):
        pictures = np.rint(frame.depth / 0.0005).astype(np.uint16), np.ascontiguousarray(frame.colour[..., ::-1])
        for (sensor, profile), picture in zip((depth, colour), pictures, strict=True):
            sent = realsense.software_video_frame()
            sent.pixels = picture
            sent.stride, sent.bpp, sent.depth_units = *picture.strides[:2], 0.0005
            sent.timestamp, sent.frame_number = 1000 * frame.time, number
            sent.domain, sent.profile = realsense.timestamp_domain.hardware_clock, profile.as_video_stream_profile()
            sensor.on_video_frame(sent)
        for queue in queues:  # the recorder passes each frame on once it has taken it
            queue.wait_for_frame()
    for sensor, _ in (depth, colour):
        sensor.stop()
        sensor.close()
    del recorder
