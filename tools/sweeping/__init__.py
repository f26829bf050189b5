"""The parts of `longzoo sweep`. The experiments that compare models use its search, matching and verdict too."""
