"""A Llama with a vocabulary of a few words that says what a test tells it to."""

import itertools
import json

import torch

from longzoo import load_model

WORDS = ["<unk>", "<s>", "</s>", "<|end|>", "▁", "p", "q", "r", "z", "▁p", "▁pq"]


def save_tokenizer(folder):
    """In Llama 2's style: a space in front of the text, and <s> in front of that."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate(WORDS)}
    inner = Tokenizer(models.BPE(vocabulary, [("▁", "p"), ("▁p", "q")], unk_token="<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = dict(unk_token="<unk>", bos_token="<s>", eos_token="</s>", extra_special_tokens=["<|end|>"])
    PreTrainedTokenizerFast(tokenizer_object=inner, **names).save_pretrained(folder)
    return folder


@torch.no_grad()
def scripted(folder, script, generation=None, **config):
    """Each word of `script` is followed by the next."""
    model = load_model("llama-tiny", **{"vocab_size": len(WORDS), "bos_token_id": 1, "eos_token_id": 2} | config)
    for weight in (weight for weight in model.parameters() if weight.dim() == 2):
        weight.zero_()
    for word, following in itertools.pairwise(map(WORDS.index, script.split())):
        model.get_input_embeddings().weight[word, word] = model.lm_head.weight[following, word] = 1
    model.save_pretrained(folder)
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return save_tokenizer(folder)
