"""The sizes of blocks and samples.

They follow from the data alone, never from the cluster, so that one seed gives one model.
"""

from dsemiboost.rows import make_spans

MAX_DENSE_COLUMNS = 100_000
MAX_BLOCK_ROWS = 131_072
BLOCK_VALUES = 2**24  # 64 MB of float32 features
BLOCK_SCORES = 2**21  # a round holds about a dozen arrays of rows × classes at once
PARALLEL_BLOCKS = 8  # the most blocks that are made only for parallelism
LABELED_VALUES = 2**26  # the labeled rows that one worker gathers: 256 MB of float32
SAMPLE_VALUES = 2**24  # any other rows that one worker gathers
RAW_SAMPLE_VALUES = SAMPLE_VALUES // 2  # the same before encoding, when they can be float64


def plan_block_spans(n_rows: int, n_features: int, n_classes: int, min_rows: int) -> list[slice]:
    """Split the rows into equal blocks: enough for several workers, and none too large for one."""
    # A power of two, so that one class more or less seldom changes the blocks of a stored S.
    max_rows_for_classes = BLOCK_SCORES // 2 ** (n_classes - 1).bit_length()
    max_rows = min(MAX_BLOCK_ROWS, BLOCK_VALUES // n_features, max_rows_for_classes)
    n_blocks = 1
    while n_blocks < PARALLEL_BLOCKS and n_rows >= 2 * n_blocks * min_rows:
        n_blocks *= 2
    n_blocks = max(n_blocks, -(-n_rows // max_rows))
    return make_spans(n_rows, -(-n_rows // n_blocks))
