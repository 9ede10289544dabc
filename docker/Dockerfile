# Build from the checkout's root: docker build -f docker/Dockerfile -t phys2real .
# scripts/check_image builds it and trains in it, with Docker or buildah. See docs/training.md.
# Every step is a script, so that the tests can run it without either.
# The image has no nvcc, so `scan` fits its Gaussian splat on the CPU there.
# Copies name their mode, which would otherwise depend on the checkout's umask.

# torch's and Warp's wheels bring their CUDA libraries, so the smallest image is enough.
ARG BASE=docker.io/nvidia/cuda:13.0.2-base-ubuntu24.04
FROM ${BASE} AS dependencies
COPY --chmod=755 docker/system.sh /opt/source/docker/
RUN ["/opt/source/docker/system.sh", "1000"]
USER 1000:1000
WORKDIR /opt/source
ENV PATH=/opt/phys2real/bin:/opt/uv/bin:$PATH UV_NO_CACHE=1
# The 8 GB of this layer are built again only when one of these files changes.
COPY --chmod=755 docker/install.sh docker/
COPY --chmod=644 pyproject.toml requirements.lock ./
RUN ["docker/install.sh", "dependencies", "/opt/phys2real"]

FROM dependencies AS project
COPY --chown=1000:1000 --chmod=755 . .
RUN ["docker/install.sh", "project", "/opt/phys2real"]
WORKDIR /work
ENTRYPOINT ["/opt/source/docker/entrypoint.sh"]
CMD ["train", "tblock", "--resume", "--device", "cuda"]

# The target `isaacsim` adds Isaac Sim, which only `physics=isaacsim_physx` needs. It has never been built.
# Isaac Sim comes from NVIDIA's own package index, whose address is in its installation guide, and under NVIDIA's
# licence. Nothing here accepts that licence: Isaac Sim asks when it first starts.
#   docker build -f docker/Dockerfile --target isaacsim --build-arg ISAACSIM_INDEX=URL -t phys2real-isaacsim .
#   docker run --rm -it --init --gpus all -v phys2real-work:/work phys2real-isaacsim \
#       isaaclab train --task Phys2Real-Push-TBlock-Franka physics=isaacsim_physx
# Kit writes into its own installation, so this image takes no --user. Packages that only Isaac Sim needs are not locked.
FROM dependencies AS isaacsim
USER 0:0
RUN ["docker/system.sh", "1000", "libglu1-mesa", "libsm6", "libvulkan1", "libxrandr2", "libxt6t64"]
USER 1000:1000
ARG ISAACSIM_INDEX
RUN ["docker/install.sh", "isaacsim", "/opt/phys2real"]
COPY --chown=1000:1000 --chmod=755 . .
RUN ["docker/install.sh", "project", "/opt/phys2real"]
ENV NVIDIA_DRIVER_CAPABILITIES=all
WORKDIR /work
ENTRYPOINT ["/opt/source/docker/entrypoint.sh"]
CMD ["doctor"]

# The last stage is the default one: Isaac Lab on Newton, without Kit. Were it empty, buildah would leave a container.
FROM project AS kitless
LABEL org.opencontainers.image.title="Phys2Real"
