"""Write the made-up pump readings that ../nightly.toml runs on."""

from pathlib import Path

import numpy as np
import pandas as pd

STATES = np.array(["healthy", "worn", "blocked"])
N_READINGS, N_LABELS, N_VALIDATION = 1500, 30, 300


def make_readings(n_rows: int, rng: np.random.Generator) -> pd.DataFrame:
    """As the load changes, the states follow curves that wind round each other."""
    state = rng.integers(len(STATES), size=n_rows)
    load = rng.uniform(size=n_rows)
    angle = 2 * np.pi * (state / len(STATES) + 0.75 * load)
    return pd.DataFrame(
        {
            "reading": [f"R{row:04d}" for row in range(n_rows)],
            "load": 100 * load,
            "pressure": 4 + np.cos(angle) + rng.normal(0, 0.12, n_rows),
            "vibration": 2 + np.sin(angle) + rng.normal(0, 0.12, n_rows),
            "state": STATES[state],
        }
    ).round(2)


if __name__ == "__main__":
    folder = Path(__file__).parent
    rows = make_readings(N_READINGS + N_VALIDATION, np.random.default_rng(0))
    rows[:N_READINGS].drop(columns="state").to_csv(folder / "readings.csv", index=False)
    rows[:N_LABELS][["reading", "state"]].to_csv(folder / "labels.csv", index=False)
    rows[N_READINGS:].to_csv(folder / "validation.csv", index=False)
