"""The published parameters of each corruption, for 32, 64 and 224 px.

A row holds levels 0 to 5. Level 0 is this project's: the value that changes nothing, or that of
level 1 where there is none.
"""

from math import inf

import numpy as np

MAX_SEVERITY = 5

_Table = dict[str, dict[str, tuple[float, ...]]]

_PX_32: _Table = {
    "gaussian_noise": {"sigma": (0, 0.04, 0.06, 0.08, 0.09, 0.1)},
    "shot_noise": {"photons": (inf, 500, 250, 100, 75, 50)},
    "impulse_noise": {"share": (0, 0.01, 0.02, 0.03, 0.05, 0.07)},
    "speckle_noise": {"sigma": (0, 0.06, 0.1, 0.12, 0.16, 0.2)},
    "gaussian_blur": {"sigma": (0, 0.4, 0.6, 0.7, 0.8, 1)},
    "defocus_blur": {"radius": (0, 0.3, 0.4, 0.5, 1, 1.5), "sigma": (0, 0.4, 0.5, 0.6, 0.2, 0.1)},
    "glass_blur": {
        "sigma": (0, 0.05, 0.25, 0.4, 0.25, 0.4),
        "reach": (0, 1, 1, 1, 1, 1),
        "passes": (0, 1, 1, 1, 2, 2),
    },
    "motion_blur": {"radius": (6, 6, 6, 6, 8, 9), "sigma": (0, 1, 1.5, 2, 2, 2.5)},
    "zoom_blur": {"copies": (0, 7, 12, 16, 21, 26), "step_percent": (0, 1, 1, 1, 1, 1)},
    "snow": {
        "mean": (0.1, 0.1, 0.1, 0.15, 0.25, 0.3),
        "spread": (0.2, 0.2, 0.2, 0.3, 0.3, 0.3),
        "zoom": (1, 1, 1, 1.75, 2.25, 1.25),
        "threshold": (0.6, 0.6, 0.5, 0.55, 0.6, 0.65),
        "radius": (8, 8, 10, 10, 12, 14),
        "sigma": (3, 3, 4, 4, 6, 12),
        "scene": (0.95, 0.95, 0.9, 0.9, 0.85, 0.8),
    },
    "frost": {"scene": (1, 1, 1, 0.9, 0.85, 0.75), "texture": (0, 0.2, 0.3, 0.4, 0.4, 0.45)},
    "fog": {"thickness": (0, 0.2, 0.5, 0.75, 1, 1.5), "decay": (3, 3, 3, 2.5, 2, 1.75)},
    "brightness": {"shift": (0, 0.05, 0.1, 0.15, 0.2, 0.3)},
    "contrast": {"gain": (1, 0.75, 0.5, 0.4, 0.3, 0.15)},
    "saturate": {"gain": (1, 0.3, 0.1, 1.5, 2, 2.5), "shift": (0, 0, 0, 0, 0.1, 0.2)},
    "elastic_transform": {
        "strength": (0, 0, 0.05, 0.08, 0.1, 0.1),
        "sigma": (0, 0, 0.2, 0.06, 0.04, 0.03),
        "jitter": (0, 0.08, 0.07, 0.06, 0.05, 0.03),
        "unit": (32, 32, 32, 32, 32, 32),
    },
    "pixelate": {"side": (32, 30, 28, 27, 24, 20)},
    "jpeg_compression": {"quality": (80, 80, 65, 58, 50, 40)},
    "spatter": {
        "mean": (0.62, 0.62, 0.65, 0.65, 0.65, 0.65),
        "spread": (0.1, 0.1, 0.1, 0.3, 0.1, 0.1),
        "sigma": (0.7, 0.7, 0.8, 1, 0.7, 0.5),
        "threshold": (0.7, 0.7, 0.7, 0.69, 0.69, 0.68),
        "finish": (0.5, 0.5, 0.5, 0.5, 0.6, 0.6),
    },
}

_PX_64: _Table = {
    **_PX_32,
    "gaussian_noise": {"sigma": (0, 0.04, 0.08, 0.12, 0.15, 0.18)},
    "shot_noise": {"photons": (inf, 250, 100, 50, 30, 15)},
    "impulse_noise": {"share": (0, 0.01, 0.02, 0.05, 0.08, 0.14)},
    "speckle_noise": {"sigma": (0, 0.15, 0.2, 0.25, 0.3, 0.35)},
    "gaussian_blur": {"sigma": (0, 0.5, 0.75, 1, 1.25, 1.5)},
    "defocus_blur": {"radius": (0, 0.5, 1, 1.5, 2.5, 3), "sigma": (0, 0.6, 0.1, 0.1, 0.01, 0.1)},
    "glass_blur": {
        "sigma": (0, 0.1, 0.5, 0.6, 0.7, 0.9),
        "reach": (0, 1, 1, 1, 2, 2),
        "passes": (0, 1, 1, 2, 1, 2),
    },
    "motion_blur": {"radius": (10, 10, 10, 10, 10, 12), "sigma": (0, 1, 1.5, 2, 2.5, 3)},
    "snow": {**_PX_32["snow"], "scene": (0.8, 0.8, 0.8, 0.7, 0.65, 0.6)},
    "frost": {"scene": (1, 1, 0.9, 0.8, 0.75, 0.7), "texture": (0, 0.3, 0.4, 0.45, 0.5, 0.55)},
    "fog": {"thickness": (0, 0.4, 0.7, 1, 1.5, 2), "decay": (3, 3, 3, 2.5, 2, 1.75)},
    "brightness": {"shift": (0, 0.1, 0.2, 0.3, 0.4, 0.5)},
    "contrast": {"gain": (1, 0.4, 0.3, 0.2, 0.1, 0.05)},
    "saturate": {"gain": (1, 0.3, 0.1, 2, 5, 30), "shift": (0, 0, 0, 0, 0.1, 0.2)},
    "elastic_transform": {
        "strength": (0, 0, 0.05, 0.1, 0.1, 0.16),
        "sigma": (0, 0, 0.3, 0.08, 0.03, 0.03),
        "jitter": (0, 0.08, 0.06, 0.06, 0.03, 0.02),
        "unit": (64, 64, 64, 64, 64, 64),
    },
    "pixelate": {"side": (64, 57, 51, 44, 38, 32)},
    "jpeg_compression": {"quality": (65, 65, 58, 50, 40, 25)},
    "spatter": {
        **_PX_32["spatter"],
        "threshold": (0.7, 0.7, 0.7, 0.69, 0.68, 0.67),
        "finish": (0.6, 0.6, 0.6, 0.6, 0.6, 0.6),
    },
}

_PX_224: _Table = {
    "gaussian_noise": {"sigma": (0, 0.08, 0.12, 0.18, 0.26, 0.38)},
    "shot_noise": {"photons": (inf, 60, 25, 12, 5, 3)},
    "impulse_noise": {"share": (0, 0.03, 0.06, 0.09, 0.17, 0.27)},
    "speckle_noise": {"sigma": (0, 0.15, 0.2, 0.35, 0.45, 0.6)},
    "gaussian_blur": {"sigma": (0, 1, 2, 3, 4, 6)},
    "defocus_blur": {"radius": (0, 3, 4, 6, 8, 10), "sigma": (0, 0.1, 0.5, 0.5, 0.5, 0.5)},
    "glass_blur": {
        "sigma": (0, 0.7, 0.9, 1, 1.1, 1.5),
        "reach": (0, 1, 2, 2, 3, 4),
        "passes": (0, 2, 1, 3, 2, 2),
    },
    "motion_blur": {"radius": (10, 10, 15, 15, 15, 20), "sigma": (0, 3, 5, 8, 12, 15)},
    "zoom_blur": {"copies": (0, 12, 16, 11, 13, 11), "step_percent": (0, 1, 1, 2, 2, 3)},
    "snow": {
        "mean": (0.1, 0.1, 0.2, 0.55, 0.55, 0.55),
        "spread": (0.3, 0.3, 0.3, 0.3, 0.3, 0.3),
        "zoom": (3, 3, 2, 4, 4.5, 2.5),
        "threshold": (0.5, 0.5, 0.5, 0.9, 0.85, 0.85),
        "radius": (10, 10, 12, 12, 12, 12),
        "sigma": (4, 4, 4, 8, 8, 12),
        "scene": (0.8, 0.8, 0.7, 0.7, 0.65, 0.55),
    },
    "frost": {"scene": (1, 1, 0.8, 0.7, 0.65, 0.6), "texture": (0, 0.4, 0.6, 0.7, 0.7, 0.75)},
    "fog": {"thickness": (0, 1.5, 2, 2.5, 2.5, 3), "decay": (2, 2, 2, 1.7, 1.5, 1.4)},
    "brightness": {"shift": (0, 0.1, 0.2, 0.3, 0.4, 0.5)},
    "contrast": {"gain": (1, 0.4, 0.3, 0.2, 0.1, 0.05)},
    "saturate": {"gain": (1, 0.3, 0.1, 2, 5, 20), "shift": (0, 0, 0, 0, 0.1, 0.2)},
    "elastic_transform": {
        "strength": (0, 2, 2, 0.05, 0.07, 0.12),
        "sigma": (0.7, 0.7, 0.08, 0.01, 0.01, 0.01),
        "jitter": (0, 0.1, 0.2, 0.02, 0.02, 0.02),
        "unit": (244, 244, 244, 244, 244, 244),  # Not 224: the published generator has 244.
    },
    "pixelate": {"side": (224, 134, 112, 89, 67, 56)},
    "jpeg_compression": {"quality": (25, 25, 18, 15, 10, 7)},
    "spatter": {
        "mean": (0.65, 0.65, 0.65, 0.65, 0.65, 0.67),
        "spread": (0.3, 0.3, 0.3, 0.3, 0.3, 0.4),
        "sigma": (4, 4, 3, 2, 1, 1),
        "threshold": (0.69, 0.69, 0.68, 0.68, 0.65, 0.65),
        "finish": (0.6, 0.6, 0.6, 0.5, 1.5, 1.5),
    },
}

_TABLES = {32: _PX_32, 64: _PX_64, 224: _PX_224}


def published_size(shorter_side: int) -> int:
    """The size whose parameters suit an image: the nearest, by ratio."""
    return 32 if shorter_side <= 45 else 64 if shorter_side <= 119 else 224


def constants_for(name: str, shorter_side: int) -> dict[str, np.ndarray]:
    """Each parameter of a corruption at the levels 0…5."""
    rows = _TABLES[published_size(shorter_side)][name]
    return {parameter: np.array(row, dtype=np.float64) for parameter, row in rows.items()}
