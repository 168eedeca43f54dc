"""Random changes to batches of NCHW images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.alignment.networks.backend import Tensor, nn, torch
from encoding.alignment.training.settings import Training

_GREY = 127 / 255


def jitter(images: Tensor, training: Training, rng: np.random.Generator) -> Tensor:
    """Each image as the eye might have caught it: shifted, turned, scaled and sheared, on grey."""
    limits = np.array([training.shift] * 2 + [training.rotation, training.scale, training.shear])
    if not limits.any():
        return images
    x, y, turn, scale, shear = (rng.uniform(-1, 1, (len(images), 5)) * limits).T
    cos, sin, slant = np.cos(np.radians(turn)), np.sin(np.radians(turn)), np.tan(np.radians(shear))
    linear = np.array([[cos, cos * slant - sin], [sin, sin * slant + cos]]) * (1 + scale)
    # Positions are in half heights from the centre.
    back = np.linalg.inv(linear.transpose(2, 0, 1))
    shift = np.stack([x, y], axis=1)[..., None] * 2 / training.image_degrees
    return _warp(images, back, -back @ shift)


def crop_and_mirror(images: Tensor, rng: np.random.Generator) -> Tensor:
    """A random part of each image, at least half its area, mirrored half of the time."""
    side = np.sqrt(rng.uniform(0.5, 1, len(images)))
    mirror = rng.choice([-1, 1], len(images))
    back = np.array([[side * mirror, 0 * side], [0 * side, side]]).transpose(2, 0, 1)
    room = (1 - side)[:, None] * [images.shape[3] / images.shape[2], 1]
    return _warp(images, back, (rng.uniform(-1, 1, room.shape) * room)[..., None])


def _warp(images: Tensor, linear: NDArray[Any], offset: NDArray[Any]) -> Tensor:
    """The pixel at p takes the value at `linear` p + `offset`, in half heights from the centre."""
    # torch's grid runs from -1 to 1 along both sides, whatever their lengths.
    sides = np.array([images.shape[3] / images.shape[2], 1])
    matrices = np.concatenate([linear * sides, offset], axis=2) / sides[:, None]
    grid = nn.functional.affine_grid(torch.tensor(matrices).to(images), list(images.shape), False)
    warped = nn.functional.grid_sample(images - _GREY, grid, align_corners=False) + _GREY
    return warped.clamp_(0, 1).contiguous(memory_format=torch.channels_last)
