"""How the rows of an update are divided: global batch = micro-batch × accumulation steps × readers.

A *reader* is a rank or, under context parallelism, a group of ranks that share the same rows.
"""

from collections.abc import Collection, Mapping

from ...utils.errors import UserError
from ...utils.flags import flag
from .settings import TrainSettings

BATCH_FLAGS = ("global_batch_size", "micro_batch_size", "accumulation_steps")


def divide_batch(
    s: TrainSettings,
    given: Collection[str],
    readers: int,
    *,
    aliases: Mapping[str, str],
    follows_ranks: bool,
    resumed: bool,
) -> dict[str, int]:
    """All three flags, from those that were `given` and from the defaults in `s`.

    With `follows_ranks`, a micro-batch or accumulation that is given replaces a preset's global batch by the product.
    A `resumed` run keeps its global batch all the same, and divides it anew.
    """
    rows, micro, accumulation = (getattr(s, name) for name in BATCH_FLAGS)
    rows_flag, micro_flag, accumulation_flag = (_spell(name, aliases) for name in BATCH_FLAGS)
    fixed = {name for name in BATCH_FLAGS if name in given and getattr(s, name) is not None}
    if "global_batch_size" not in fixed and (rows is None or (fixed and follows_ranks)):
        product = (micro or rows or 1) * (accumulation or 1) * readers
        if resumed and product != rows:
            fixed = set()
        else:
            rows = product
    among = f"{readers} ranks" if s.context_parallel == 1 else f"{readers} groups of ranks"
    if rows % readers:
        raise UserError(f"{rows_flag} {rows} does not divide among {among}; change one of the two")
    share = rows // readers
    if fixed >= {"micro_batch_size", "accumulation_steps"} and micro * accumulation != share:
        factors = f"{micro_flag} {micro} × {accumulation_flag} {accumulation} × {among}"
        raise UserError(f"{rows_flag} {rows} is not {factors}; leave one of them out")
    for name, spelled in (("micro_batch_size", micro_flag), ("accumulation_steps", accumulation_flag)):
        if name in fixed and share % getattr(s, name):
            raise UserError(
                f"{spelled} {getattr(s, name)} does not divide the {share} rows that each rank has "
                f"of {rows_flag} {rows}; change one of the two"
            )
    if "accumulation_steps" in fixed:
        micro = share // accumulation
    else:  # the largest micro-batch that divides the share, and is no larger than the one that was asked for
        most = min(share, micro or max(1, share // (accumulation or 1)))
        micro = next(size for size in range(most, 0, -1) if share % size == 0)
    return dict(zip(BATCH_FLAGS, (rows, micro, share // micro), strict=True))


def _spell(field: str, aliases: Mapping[str, str]) -> str:
    """A flag with the original's name for it, since the user may have typed either."""
    others = [flag(alias.lstrip("-")) for alias, target in aliases.items() if target.replace("-", "_") == field]
    return flag(field) + (f" ({others[0]})" if others else "")
