# mkdir -p work && docker compose -f docker/compose.yaml up --build
# Trains OBJECT into work/runs, and shows TensorBoard at http://localhost:6006.
# WORK may give the absolute path of another folder, and RUN_AS the user as UID:GID.
name: phys2real

x-image: &image
  image: phys2real
  init: true
  user: ${RUN_AS:-1000:1000}
  volumes:
    - type: bind
      source: ${WORK:-../work}
      target: /work

services:
  train:
    <<: *image
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [train, "${OBJECT:-tblock}", --resume, --device, cuda]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  tensorboard:
    <<: *image
    command: [tensorboard, --logdir, runs, --host, 0.0.0.0]
    pull_policy: never # the other service builds it
    ports:
      - 127.0.0.1:6006:6006 # it has no login, so only this machine may connect
