"""A fit from start to end: its plan, the boosting rounds and their checkpoints."""
