#!/bin/bash
# A pool on each node of a Slurm job, and a dispatcher on the first.
#   sbatch --nodes 4 deploy/feedline.sbatch                    serves until the job ends
#   sbatch --nodes 4 deploy/feedline.sbatch python train.py    serves that command, and ends with it
# With FEEDLINE_ADDRESS set, the pools join that service instead. PORT fixes the dispatcher's.
# Every node needs `feedline` on its PATH, and the key: a shared home folder gives both.
#SBATCH --job-name=feedline
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --no-kill
#SBATCH --signal=URG@90
set -euo pipefail

dispatcher='' pools=''
stop() {
    set +e
    for _ in {1..10}; do
        kill -0 "$pools" 2>/dev/null && scancel --signal=URG "$SLURM_JOB_ID" && sleep 1
    done
    kill "$pools" "$dispatcher" 2>/dev/null
    wait
}
trap stop EXIT

if [[ -z ${FEEDLINE_ADDRESS:-} ]]; then
    log=$(mktemp)
    feedline serve --bind "tcp://0.0.0.0:${PORT:-0}" --workers 0 --device cpu --log-level info \
        2> >(tee "$log" >&2) &
    dispatcher=$!
    # By then it has also made the key, if there was none.
    until port=$(grep -oP -m1 'serving at \S+:\K\d+' "$log"); do
        kill -0 "$dispatcher"
        sleep 0.2
    done
    rm "$log"
    unset FEEDLINE_METRICS # The pool on this node could not have the same port.
    FEEDLINE_ADDRESS=tcp://$(hostname):$port
    export FEEDLINE_ADDRESS
fi
echo "Trainers connect to $FEEDLINE_ADDRESS"

# Slurm signals every process of a step, and SIGTERM would end the workers in the middle of their batches.
# So it sends SIGURG, which they ignore, and this passes SIGTERM to the pool alone, which drains.
run_pool() {
    feedline worker "$FEEDLINE_ADDRESS" --workers "$1" --bind tcp://0.0.0.0:0 --advertise "$(hostname)" &
    local pool=$!
    trap 'kill -TERM "$pool"; wait "$pool"; exit' URG
    wait "$pool"
}
export -f run_pool

# A lost node or pool ends nothing else: its batches are made by the others.
srun --overlap --no-kill --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c "run_pool ${FEEDLINE_WORKERS:-$SLURM_CPUS_PER_TASK}" &
pools=$!

if (($#)); then
    "$@"
else
    wait "$pools"
fi
