"""Showing a diffusion model's samples. Whatever it generates stays text."""

import codecs
import html
import itertools
from collections.abc import Sequence

from ....utils.text import printable
from ....utils.tokenizer import Tokenizer

_STYLE = """
:root { color-scheme: light dark }
body { font: 16px system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
pre { white-space: pre-wrap; overflow-wrap: anywhere; padding: .8rem; background: #8881; border-radius: .4rem }
mark { background: #fc36; color: inherit } i { font-style: normal; opacity: .3 }
nav { display: flex; gap: 1rem } input { flex: 1 }
"""
_PLAYER = """
const steps = [...document.querySelectorAll("section")], slider = document.querySelector("input");
let timer;
const show = () => steps.forEach((step, index) => step.hidden = index != slider.value);
const play = () => {
  clearInterval(timer); slider.value = 0; show();
  timer = setInterval(() => { if (slider.value == slider.max) clearInterval(timer); slider.stepUp(); show(); }, 150);
};
slider.oninput = () => { clearInterval(timer); show(); };
document.querySelector("button").onclick = play;
play();
"""


def is_valid_utf8(sample: bytes) -> bool:
    """Training rows are cut by length, so a faithful sample may begin and end inside a character."""
    start = len(list(itertools.takewhile(lambda byte: byte & 0xC0 == 0x80, sample[:3])))
    try:
        codecs.getincrementaldecoder("utf-8")().decode(sample[start:], final=False)
    except UnicodeDecodeError:
        return False
    return True


def samples_page(title: str, texts: Sequence[str]) -> str:
    return _page(title, "\n".join(f"<pre>\n{_escape(text)}</pre>" for text in texts))


def denoising_page(
    title: str, frames: Sequence[tuple[int, Sequence[Sequence[int]]]], tokenizer: Tokenizer, mask_id: int
) -> str:
    """A player for (t, each row's symbols), which marks what changed since the frame before."""
    sections = []
    for index, (t, rows) in enumerate(frames):
        earlier = frames[max(index - 1, 0)][1]
        texts = "".join(_marked(row, before, tokenizer, mask_id) for row, before in zip(rows, earlier, strict=True))
        sections.append(f"<section{' hidden' * (index < len(frames) - 1)}><p>t = {t}</p>{texts}</section>")
    last = len(frames) - 1
    controls = f'<nav><button>Play</button><input type="range" aria-label="Step" max="{last}" value="{last}"></nav>'
    return _page(title, "\n".join([controls, *sections, f"<script>{_PLAYER}</script>"]))


def _marked(row: Sequence[int], before: Sequence[int], tokenizer: Tokenizer, mask_id: int) -> str:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a character may straddle two runs
    parts = []
    runs = itertools.groupby(zip(row, before, strict=True), lambda pair: (pair[0] == mask_id, pair[0] != pair[1]))
    for (masked, changed), run in runs:
        ids = [symbol for symbol, _ in run]
        if masked:
            parts += [_escape(decoder.decode(b"", final=True)), f"<i>{'░' * len(ids)}</i>"]
        else:
            text = _escape(decoder.decode(tokenizer.to_bytes(ids)))
            parts.append(f"<mark>{text}</mark>" if changed else text)
    return f"<pre>\n{''.join(parts)}{_escape(decoder.decode(b'', final=True))}</pre>"


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _page(title: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">\n'
        f"<title>{_escape(title)}</title><style>{_STYLE}</style>\n<h1>{_escape(title)}</h1>\n{body}\n</html>\n"
    )
