# From the checkout's root: sky jobs launch docker/skypilot.yaml --env BUCKET=a-bucket-name-of-your-own
# After a preemption SkyPilot runs the same command on a new machine, and it carries on from the bucket.
# --gpus L4:4 and --num-nodes 2 add ranks. A bucket has no locks, so give each job its own --env RUN=NAME.
name: phys2real

resources:
  accelerators: L4:1
  use_spot: true
  disk_size: 100
  any_of: # images with NVIDIA driver 580, which torch's CUDA 13 needs; older defaults have 535
    - {infra: aws, image_id: "skypilot:custom-gpu-ubuntu-cuda13"}
    - {infra: gcp, image_id: "skypilot:custom-gpu-ubuntu-2204-cuda13"}
num_nodes: 1

envs:
  BUCKET: null
  OBJECT: tblock # or a folder, such as /work/objects/my-hammer in the bucket
  RUN: run

workdir: .
file_mounts:
  /work:
    name: ${BUCKET}
    mode: MOUNT_CACHED # a plain mount cannot append to a log or replace a checkpoint

# The checkout travels through a bucket, which drops its files' executable bits.
setup: bash docker/require_gpu.sh && bash scripts/run doctor

run: |
  .venv/bin/torchrun --nnodes "$SKYPILOT_NUM_NODES" --node-rank "$SKYPILOT_NODE_RANK" \
    --nproc-per-node "$SKYPILOT_NUM_GPUS_PER_NODE" --master-addr "$(head -n 1 <<<"$SKYPILOT_NODE_IPS")" \
    -m phys2real train "$OBJECT" --out "/work/runs/$RUN" --resume --device cuda
