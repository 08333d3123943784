"""The learners, the fitted members and their predictions. Nothing here imports Dask."""
