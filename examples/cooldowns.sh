#!/usr/bin/env bash
# Two cooldowns from one trunk at a constant rate: finished models at two budgets, for little more than the longer.
# STEPS is the distance between the two. Further flags go to the trunk, and the branches take them from there.
set -euo pipefail
steps=${STEPS:-200}

longzoo train lm --model mamba2-tiny --set num_hidden_layers=2 --initial-state carried --global-batch-size 8 \
  --lr-schedule wsd --decay-steps 0 --max-steps $((2 * steps)) --save-every $steps --eval-every $((steps / 4)) \
  --eval-tokens 32768 --sample-tokens 0 --output-dir runs/wsd/trunk "$@"

for start in $steps $((2 * steps)); do
  longzoo train lm --branch-from "$(printf 'runs/wsd/trunk/checkpoints/step-%08d' $start)" \
    --decay-steps $((start / 4)) --max-steps $((start + start / 4)) --output-dir runs/wsd/cooldown-$start
done
longzoo compare runs/wsd --metrics eval_loss lr --output-dir runs/wsd
