#!/bin/bash
# Runs a job to its end, over as many allocations as it takes:
#
#     sbatch requeue.sbatch prompts.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
#
# Add what your cluster needs, such as --gpus=1, --cpus-per-task=8 and --mem=32G.
#SBATCH --job-name=infer
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# SLURM signals this shell and not its children, and bash runs a trap only while it waits.
warned=false terminated=false
trap 'warned=true; kill -USR1 "$job" 2>/dev/null' USR1
trap 'terminated=true; kill -TERM "$job" 2>/dev/null' TERM
infer run "$@" &
job=$!
while kill -0 "$job" 2>/dev/null; do
    wait "$job"
done
wait "$job"
code=$?

# TERM means scancel, which should end the job, or preemption, after which SLURM requeues it by itself.
if ! $terminated && { [ "$code" = 75 ] || { $warned && [ "$code" -gt 128 ]; }; }; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
