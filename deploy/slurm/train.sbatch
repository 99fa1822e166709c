#!/usr/bin/env bash
# Profiles a torchrun job, with one watcher on each node:
#   OTEL_EXPORTER_OTLP_ENDPOINT=http://gateway:4317 sbatch train.sbatch train.py --epochs 3
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# At the time limit, Slurm kills everything after KillWait (30 s). This leaves time to drain.
#SBATCH --signal=TERM@90
set -euo pipefail

: "${OTEL_EXPORTER_OTLP_ENDPOINT:?set it to your Collector, such as http://gateway:4317}"
: "${1:?name the training script}"
export OTEL_SERVICE_NAME=${OTEL_SERVICE_NAME:-$SLURM_JOB_NAME}
export OTELPROF_RUN_ID=${OTELPROF_RUN_ID:-$SLURM_JOB_ID}
export OTELPROF_SHIPPER=external
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export FIRST_NODE=${nodes%%$'\n'*}

on_each_node() {
    # A disk of the node's own: the spool is memory-mapped.
    export OTELPROF_SPOOL_DIR=${TMPDIR:-/tmp}/otelprof-job-$SLURM_JOB_ID
    mkdir -p -m 700 "$OTELPROF_SPOOL_DIR"
    otelprof watch "$OTELPROF_SPOOL_DIR" --drain-timeout-s 45 &
    local watcher=$! status=0

    torchrun --nnodes="$SLURM_NNODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
        --node-rank="$SLURM_NODEID" --master-addr="$FIRST_NODE" \
        --master-port="${FIRST_NODE_PORT:-29500}" -m otelprof run "$@" &
    local job=$!
    trap 'kill -TERM "$job"' TERM
    # A signal ends `wait` early.
    while kill -0 "$job" 2>/dev/null; do wait "$job"; done
    wait "$job" || status=$?

    kill -TERM "$watcher"
    wait "$watcher" || echo "Unsent spans remain in $OTELPROF_SPOOL_DIR on $HOSTNAME" >&2
    return "$status"
}

srun bash -c "$(declare -f on_each_node); on_each_node \"\$@\"" on_each_node "$@"
