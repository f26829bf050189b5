"""Tiny RAMba and mamba_nsa models, with every weight random so that none can be ignored unnoticed."""

import torch

from longzoo.models.ramba import MambaNSA, MambaNSAConfig, Ramba, RambaConfig

SIZES = dict(
    vocab_size=31, hidden_size=24, num_heads=4, head_dim=12, state_size=4, initializer_range=0.3,
    num_attention_heads=4, num_kv_heads=2, chunk_size=4, chunk_topk=3, sliding_window=6,
)  # fmt: skip
RAMBA = SIZES | dict(num_lower_layers=1, num_upper_layers=2, num_upper_groups=2, num_mamba_per_gca=1, retrieval_dim=10)
NSA = SIZES | dict(num_hidden_layers=2, nsa_layers=(2,), sw_layers=(1, 2))


def tiny(family, **options):
    torch.manual_seed(0)
    model = Ramba(RambaConfig(**RAMBA | options)) if family == "ramba" else MambaNSA(MambaNSAConfig(**NSA | options))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:
                weight += 0.3 * torch.randn_like(weight)
    return model.eval()


def random_ids(*shape, seed=0):
    return torch.randint(SIZES["vocab_size"], shape, generator=torch.Generator().manual_seed(seed))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected.to(actual.dtype), atol=1e-4, rtol=0)
