#!/bin/bash
# Run one conversion on an allocation, with a Redis of its own and a worker on each node:
#
#   sbatch --nodes=4 --time=2:00:00 deploy/slurm.sh '/scratch/scans/*.h5' -o /scratch/out
#
# The arguments are those of `shardmill submit`. shardmill and redis-server must be on PATH.
# If the time runs out, run the same command again: the finished shards are kept.
#
#SBATCH --job-name=shardmill
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --signal=TERM@60
set -euo pipefail

fail() {
    echo "$1" >&2
    exit 1
}

is_running() {
    kill -0 "$1" 2>/dev/null
}

# Slurm kills all that is left when this script ends, so it waits for the workers first.
stop() {
    set +e
    if [[ ${workers-} ]] && is_running "$workers"; then
        scancel --signal=TERM "$SLURM_JOB_ID" # Reaches the workers alone. Signalling srun would kill them.
        wait "$workers"
    fi
    jobs -p | xargs -r kill 2>/dev/null
    wait
    rm -rf "$scratch"
}

: "${SLURM_JOB_ID:?run this script with sbatch}"
scratch=$(mktemp -d)
trap stop EXIT

port=${REDIS_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
password=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
SHARDMILL_REDIS="redis://:$password@$(hostname):$port"
export SHARDMILL_REDIS

# The password goes in on standard input, because every user can read a command line.
redis-server - --port "$port" --dir "$scratch" --save '' <<<"requirepass $password" >"$scratch/log" 2>&1 &
redis=$!
# Its own log is the proof: whatever answers on the port could be another user's.
until grep -qs 'Ready to accept connections' "$scratch/log"; do
    is_running "$redis" || fail "Redis did not start (REDIS_PORT chooses its port): $(tail -n 3 "$scratch/log")"
    sleep 0.1
done

srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole \
    --cpu-bind=none --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 shardmill worker --grace=20 &
workers=$!

# A job is cut for the slots that are there when it is planned, so give every node time to join.
deadline=$((SECONDS + 120))
until shardmill status | grep -E "^$SLURM_JOB_NUM_NODES workers?$" >/dev/null || ((SECONDS > deadline)); do
    is_running "$workers" || fail "The workers did not start."
    sleep 1
done

shardmill submit --wait "$@" &
producer=$!
while is_running "$producer"; do
    if ! is_running "$workers" || ! is_running "$redis"; then
        fail "The workers or Redis stopped before the job's end. Run the same sbatch command to go on."
    fi
    sleep 0.5
done
wait "$producer"
