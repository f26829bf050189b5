"""The recipes of `longzoo reproduce`: each module here that defines `EXPERIMENT` is one. See `lab.py`."""
