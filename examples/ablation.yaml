# What the runs of ablation.sh share. Keys are the flags of `longzoo train lm`.
model: hybrid-tiny
set:
  d_model: 64
  n_layer: 2
  mlp_width: 128
  mixers: {window: {size: 32}}
max_tokens: 1e6
seq_length: 256
global_batch_size: 8
optimizer: muon
learning_rate: 1e-2
lr_schedule: wsd
warmup_steps: 20
eval_every: 100
eval_tokens: 32768
sample_tokens: 0
