"""Replace a trained model's attention with other layers, and teach the result to imitate the original.

The stages share one token budget, and each resumes where it stopped:

    align     in OUTPUT/align: each new mixer learns the output of the one that it replaces, on the teacher's inputs
    choose    OUTPUT/choice.json, with --keep-attention: which layers get their attention back
    distil    in OUTPUT: the whole student learns the teacher's next-token distributions, and is then compared with it
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from longzoo.eval.scoring.held_out import tile
from longzoo.models.loading import load_model
from longzoo.models.teacher import Teacher
from longzoo.train.config.settings import ModelSettings, StateSettings
from longzoo.train.distilling.choice import measure_layers
from longzoo.train.distilling.stages import ALIGNED, Aligning, Distilling, Settings, Stage
from longzoo.train.trainer.launch import run
from longzoo.train.trainer.resolve import resolve
from longzoo.train.trainer.run_folder import refuse_other_contents
from longzoo.utils.cli import script
from longzoo.utils.command_line import read_flags
from longzoo.utils.errors import UserError
from longzoo.utils.flags import declarations
from longzoo.utils.metrics import last_line
from longzoo.utils.ranks import Ranks
from longzoo.utils.run_record import read_record

# While it aligns, the model holds the teacher's attention too, so its state grows and can be neither carried nor cut.
_DISTILLATION_ONLY = {
    "config",
    "teacher",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "keep_attention",
    "kept_rate_share",
}
_DISTILLATION_ONLY |= declarations(StateSettings).keys() - declarations(ModelSettings).keys()


@script
def main(argv: Sequence[str] | None = None) -> None:
    flags = read_flags(Settings, argv, defaults=Distilling.presets["demo"])
    s, ranks, given, _ = resolve(Distilling, flags, Ranks.detect())
    if s.model is None or s.max_tokens is None:
        raise UserError("distill needs the teacher as --model, and a budget for all its stages as --max-tokens")
    if ranks != Ranks.detect() and not s.dry_run:
        raise UserError("distill does not start ranks of its own; launch train/distill.py with torchrun")
    device = torch.device("meta") if s.dry_run else ranks.claim_device(s.device, s.threads)
    stage, record = Distilling(s, ranks, device), read_record(s.folder)
    if (has_begun := record is not None) and record and record["script"] != Distilling.name:
        raise UserError(f"{s.folder} holds a run of {record['script']}; choose another --output-dir")
    flags |= {"output_dir": s.folder, "teacher": s.teacher if "teacher" in given else s.model}
    if s.dry_run:
        aligning = round(s.max_tokens * s.align_share) if stage.aligns else 0
        if aligning:
            run(Aligning, _alignment_flags(s, given, aligning), [])
        run(Distilling, flags | {"max_tokens": max(1, s.max_tokens - aligning)}, [])
        return
    if not has_begun:
        _prepare(stage)
    with ranks.connect(device):  # one process group serves every stage
        if not has_begun and stage.aligns:
            run(Aligning, _alignment_flags(s, given, round(s.max_tokens * s.align_share)))
        if not has_begun and s.keep_attention:
            ranks.on_main(lambda: _choose_layers(stage))
        spent = last_line(s.folder / ALIGNED)[0].get("tokens", 0)
        if has_begun and ("max_tokens" not in given or (s.align_share and not spent)):
            flags["max_tokens"] = record and record["settings"]["max_tokens"]  # which is without alignment's
        else:
            flags["max_tokens"] = max(1, s.max_tokens - spent)
        run(Distilling, flags)


def _prepare(stage: Stage) -> None:
    """Find mistakes before the first stage has spent its time, and tokenize before there is a process group."""
    stage.plan = stage.conversion
    stage.check_model()
    refuse_other_contents({}, stage.settings, stage.plan.model)
    stage.load_data()


def _alignment_flags(s: Settings, given: Collection[str], tokens: int) -> dict[str, Any]:
    """What the user has given, by flag or by file, less what concerns the distillation alone."""
    own = {"output_dir": s.folder / ALIGNED, "max_tokens": max(1, tokens), "learning_rate": s.align_rate}
    return {name: getattr(s, name) for name in given if name not in _DISTILLATION_ONLY} | own


def _choose_layers(stage: Stage) -> None:
    s, (old, new) = stage.settings, stage.entries
    converted = [index for index, entry in enumerate(new) if entry != old[index]]
    print(f"Measuring the KL with each of {len(converted)} layers restored", flush=True)
    student: Any = (
        load_model(s.folder / ALIGNED, device=stage.device, layers=new, imitate=())
        if stage.aligns
        else stage.conversion.load(device=stage.device)
    )
    rows = tile(stage.train_data, s.seq_length, max(s.choice_tokens, s.seq_length))
    measure_layers(s.folder, student, Teacher(load_model(str(s.model), device=stage.device)), converted, rows)


if __name__ == "__main__":
    main()
