# mkdir -p work && docker compose -f docker/compose.yaml up
# Trains OBJECT into work/runs, and shows TensorBoard at http://localhost:6006.
name: phys2real

x-image: &image
  image: phys2real
  build:
    context: ..
    dockerfile: docker/Dockerfile
  user: ${RUN_AS:-1000:1000}
  volumes:
    - type: bind
      source: ${WORK:-../work}
      target: /work

services:
  train:
    <<: *image
    command: [train, "${OBJECT:-tblock}", --resume]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  tensorboard:
    <<: *image
    command: [tensorboard, --logdir, runs, --host, 0.0.0.0]
    init: true
    ports:
      - 127.0.0.1:6006:6006 # it has no login, so only this machine may connect
