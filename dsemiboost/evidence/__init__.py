"""The label evidence L: how strongly the labels favor each class in each row."""
