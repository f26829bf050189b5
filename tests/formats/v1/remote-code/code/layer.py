from longzoo.models.hybrid import mamba2
from longzoo.models.layers import register_mixer


@register_mixer("stored")
def stored(d_model):
    return mamba2(d_model, d_state=2, head_dim=4)
