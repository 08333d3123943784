"""What a zarr array's stored values leave unsaid: absent chunks, and attributes that decode it."""

from typing import Any

import numpy as np

from dsemiboost.errors import InputError

# The attributes of the CF conventions, which xarray and netCDF tools write.
FILL_ATTRIBUTES = ("_FillValue", "missing_value")
SCALE_ATTRIBUTE, OFFSET_ATTRIBUTE = "scale_factor", "add_offset"


def get_decoding_attributes(array: Any) -> dict[str, float]:
    """Return the numeric attributes that change what the array's values mean."""
    names = *FILL_ATTRIBUTES, SCALE_ATTRIBUTE, OFFSET_ATTRIBUTE
    return {k: v for k, v in array.attrs.items() if k in names and isinstance(v, int | float)}


def check_zarr_array(array: Any) -> None:
    """Raise unless an array that is passed in Python can be read as it is stored."""
    advice = "To read the stored values, pass dask.array.from_zarr(array)."
    if names := [k for k, v in get_decoding_attributes(array).items() if not np.isnan(v)]:
        raise InputError(
            f"The zarr array has the attribute {names[0]}. To apply it, open the array with "
            f"dsemiboost.files.read_table. {advice}"
        )
    # zarr omits a chunk that equals the fill value, which is usual for a run of unlabeled rows.
    fill_value = array.fill_value
    is_unlabeled = array.ndim == 1 and (fill_value in (-1, "", None) or fill_value != fill_value)
    if is_unlabeled or not array.store.supports_listing:
        return
    if n_absent := array.nchunks - array.nchunks_initialized:
        raise InputError(
            f"The zarr array lacks {n_absent:,} of its {array.nchunks:,} chunks, which would be "
            f"read as {fill_value}. Copy the store again if they were lost. {advice}"
        )
