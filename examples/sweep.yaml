# Is the layer of mingru.py better than Mamba-2? How does attention do? From the checkout:
#   longzoo sweep examples/sweep.yaml --output-dir runs/sweep
settings:  # flags of `longzoo train lm`. With no `data`, the text is Python's standard library
  set: {d_model: 64, n_layer: 2, mlp_width: 128}
  seq_length: 128
  global_batch_size: 8
  max_steps: 300
  warmup_steps: 30
models:  # the first is the baseline
  Mamba-2: {set: {layers: mamba2}}
  Attention: {set: {layers: attention}}
  minGRU: {import: examples/mingru.py, set: {layers: mingru}}
learning_rates: [3e-3, 1e-2, 3e-2]
seeds: [0, 1, 2]
match: flops
