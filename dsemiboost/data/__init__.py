"""From what users pass to equal blocks of rows, whatever its container and its chunks."""
