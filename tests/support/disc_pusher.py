"""A kind of pusher that the package lacks, written as it would be in `phys2real.objects.pusher`."""

from phys2real.objects.pusher import WRIST_REACH, PusherFamily, PusherShape, cylinder


def disc_shape(radius: float, length: float) -> PusherShape:
    """A disc of this radius, 1 cm high, on a shank that is 8 mm thick."""
    return PusherShape(
        description=f"a disc of radius {1000 * radius:g} mm",
        parts=(cylinder("disc", radius, 0.0, 0.01), cylinder("shank", 0.004, 0.01, length)),
        overhang_name="the arm's wrist",
        overhang_height=length,
        overhang_reach=radius + WRIST_REACH,
        mass=0.15,
        com=(0.0, 0.0, length - 0.02),
        moments_of_inertia=(1.5e-4, 1.5e-4, 4e-5),
    )


DISC = PusherFamily(disc_shape, radius=0.025, length=0.12)
