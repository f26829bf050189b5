"""The parts of training with carried state: lanes of text, and the state that each window starts from."""
