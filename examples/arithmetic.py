"""A task of one's own: arithmetic modulo a number, where × binds first (Grazzi et al. 2024).

longzoo train lm --import arithmetic.py --task arithmetic,modulus=7 --seq-length 40 --output-dir runs/arithmetic
longzoo eval synthetic --import arithmetic.py --model runs/arithmetic
"""

import numpy as np

from longzoo.eval.tasks.synthetic import Row, Task, register_task


@register_task("arithmetic")
class Arithmetic(Task):
    modulus: int = 5  # the ids are the digits, then +, −, × and =

    @property
    def vocab_size(self):
        return self.modulus + 4

    @property
    def chance(self):
        return 1 / self.modulus

    def row(self, length, rng):
        if length % 2:
            raise ValueError("digits and signs alternate, so the length must be even")
        digits, signs = rng.integers(self.modulus, size=length // 2), rng.integers(3, size=length // 2)
        signs[-1] = 3
        total, term = 0, digits[0]
        for sign, digit in zip(signs[:-1], digits[1:], strict=True):
            if sign == 2:
                term = term * digit % self.modulus
            else:
                total, term = total + term, -digit if sign else digit
        return Row(np.column_stack((digits, self.modulus + signs)).ravel(), length - 1, (total + term) % self.modulus)

    def training_length(self, longest, rng):
        return 2 * int(rng.integers(1, longest // 2 + 1))
