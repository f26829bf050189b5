"""`longzoo train lm` with a loss of one's own. It works with exact windows, split rows and every engine.

python examples/label_smoothing.py --data my-texts --smoothing 0.2 --initial-state carried --bptt-windows 4
"""

from dataclasses import dataclass

import torch.nn.functional as F

from longzoo.train import lm
from longzoo.train.trainer import Loss, train
from longzoo.utils.flags import setting


@dataclass(kw_only=True)
class Settings(lm.Settings):
    smoothing: float = setting(0.1, at_least=0, below=1)
    """The share of each target that is spread over the whole vocabulary."""


class Smoothed(lm.LanguageModelling):
    name = "smoothed"
    settings_class = Settings

    def loss(self, model, batch, carry):
        output = model(batch.input_ids, carry, reset=batch.reset)
        logits, targets = output.logits.flatten(0, 1), batch.targets.flatten()
        nats = F.cross_entropy(logits, targets, label_smoothing=self.settings.smoothing, reduction="sum")
        return Loss(nats, (targets != -100).sum(), output.state)


if __name__ == "__main__":
    train(Smoothed)
