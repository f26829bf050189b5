"""How many tokens one call of the model may read when all of their logits are kept."""

import torch

from ...models.base import LanguageModel, device_of

MAX_LOGITS = 2**25  # per call on a CPU: 128 MiB
# Scoring a logit takes up to 12 bytes, so a call keeps to a tenth of a GPU. The total is used, and not what happens to
# be free, so that a score repeats exactly.
GPU_BYTES_PER_LOGIT = 128


def fitting_slice(model: LanguageModel, rows: int, slice_length: int) -> int:
    """`slice_length`, or less if the logits of `rows` such slices would crowd the model's device."""
    most = MAX_LOGITS
    if (device := device_of(model)).type == "cuda":
        most = torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_LOGIT
    return max(1, min(slice_length, most // (rows * model.vocab_size)))
