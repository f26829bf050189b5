"""Keeps stock transformers from loading a folder that it would compute differently."""

from ..base import LanguageModel
from .folder import Description


class TransformersFormat(LanguageModel):
    """A family that is saved under transformers' keys and names, with a few keys that transformers passes over."""

    def unsupported_key(self) -> str | None:
        """A config key that transformers ignores, and whose value in this model changes the logits."""
        return None

    def description(self) -> Description:
        """longzoo finds a folder's family by its own stamp, so it reads neither of the two keys that change here."""
        description = super().description()
        if (key := self.unsupported_key()) is None:
            return description
        # The Auto classes refuse an unknown model type. A class such as MambaForCausalLM only warns of one, but it
        # checks that use_cache is a bool, and its error quotes this text.
        refusal = {
            "model_type": f"longzoo_{description.config['model_type']}",
            "use_cache": f"transformers would ignore this model's {key}; open it with longzoo.load_model",
        }
        return description._replace(config={**description.config, **refusal})
