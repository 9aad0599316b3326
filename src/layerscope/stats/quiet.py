"""Keeps NumPy quiet about overflow and NaN, which are ordinary data here."""

import numpy as np

quietly = np.errstate(all="ignore")
"""A decorator."""
