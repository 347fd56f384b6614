"""A folder of photographs as the input of an image classifier."""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

#: (left, top, side), as shares of the room that a square of that side leaves and of the photograph's shorter side.
SCORED = ((0.5, 0.5, 1.0), (0.5, 0.5, 0.8), (0.5, 0.5, 0.6), (0.0, 1.0, 0.7), (1.0, 0.0, 0.7), (0.5, 0.2, 0.45))
CALIBRATED_ON = ((0.0, 0.0, 0.75), (1.0, 1.0, 0.75))


def crops(folder: Path, squares: tuple[tuple[float, float, float], ...], size: int = 224) -> Tensor:
    """[photographs * squares, 3, size, size], from 0 to 1."""
    found = []
    for path in sorted(path for path in folder.glob("*") if path.suffix.lower() in (".png", ".jpg", ".jpeg")):
        image = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1) / 255
        for across, down, share in squares:
            side = int(share * min(image.shape[1:]))
            top, left = int(down * (image.shape[1] - side)), int(across * (image.shape[2] - side))
            square = image[None, :, top : top + side, left : left + side]
            found.append(F.interpolate(square, (size, size), mode="bilinear", antialias=True))
    if not found:
        sys.exit(f"{folder} has no PNG or JPEG files")
    return torch.cat(found)
