#!/usr/bin/env bash
# Three architectures with two seeds each, in one table and a PDF. Further flags, such as --data, go to every run.
set -euo pipefail

for layers in mamba2 attention mamba2,window; do
  for seed in 1 2; do
    longzoo train lm --config "$(dirname "$0")/ablation.yaml" --set "layers=$layers" --seed $seed \
      --output-dir "runs/ablation/${layers/,/+}-seed$seed" "$@"
  done
done
longzoo compare runs/ablation --against flops --plot-format pdf --output-dir runs/ablation
