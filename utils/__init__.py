"""What the scripts share: data, tokenizers, the training loop and flags."""
