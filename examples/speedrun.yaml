# The demo's quality on novels in the least time. docs/performance.md has the figures.
#   longzoo train lm --config examples/speedrun.yaml --data books/train --valid-data books/valid
model: hybrid-tiny
tokenizer: bytes
set:
  layers: [hashed_ngrams, mamba, mamba]  # tables learn the spelling, at almost no cost in FLOPs
  n_layer: 3
  mlp_width: 0
  tie_embeddings: false
  mixers: {hashed_ngrams: {orders: [3, 4, 5, 7]}, mamba: {d_state: 4}}
# Short windows in many lanes give a varied batch, and the carried state gives them a long context.
seq_length: 64
global_batch_size: 64
initial_state: carried
reset_interval: 200
optimizer: muon
learning_rate: 7e-3
weight_decay: 0.2
lr_schedule: wsd
max_steps: 1000
warmup_steps: 20
decay_steps: 730
min_lr_ratio: 0.02
eval_every: 0
save_every: 0
eval_windows: 256  # rows of 16,384
eval_batch_size: 4
