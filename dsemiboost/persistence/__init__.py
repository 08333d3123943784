"""The model file: its serializers and its migrations."""
