"""Augmented 32 × 32 images a second, for noisyrep's batches and for a plain DataLoader.

Both pad by 4, crop, flip and normalise, and end with a float batch on the device. The DataLoader applies
torchvision's transforms to one image at a time, and gets the quicker of no workers and one for each core.
The pixels are random, as their values do not affect the time. Run it on an idle machine.
"""

import argparse
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median

import numpy as np
import torch
from common import RESULTS, hardware, save
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from noisyrep.base.device import cores, pick_device
from noisyrep.data.batches import images_from_pictures
from noisyrep.data.parts import Preprocessing

BATCH, PREPROCESSING = 128, Preprocessing(32)


class PlainImages(Dataset):
    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(PREPROCESSING.mean, PREPROCESSING.std),
            ]
        )

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, row: int) -> torch.Tensor:
        return self.transform(Image.fromarray(self.pixels[row]))


def rate(epoch: Callable[[], Iterable[torch.Tensor]], device: str) -> float:
    "The median of three epochs, so that the first one's start-up does not count."
    rates = []
    for _ in range(3):
        start, count = time.perf_counter(), 0
        for x in epoch():
            count += len(x.to(device, non_blocking=True))
        if device != "cpu":
            torch.cuda.synchronize(device)
        rates.append(count / (time.perf_counter() - start))
    return median(rates)


def plain_rate(pixels: np.ndarray, workers: int, device: str) -> float:
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": device != "cpu"}
    return rate(DataLoader(PlainImages(pixels), BATCH, shuffle=True, **options).__iter__, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=50_000, help="the size of an epoch")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default the best one present")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    options = parser.parse_args()
    device = pick_device(options.device)
    pixels = np.random.default_rng(0).integers(0, 256, (options.images, 32, 32, 3), np.uint8)

    images = images_from_pictures(pixels, PREPROCESSING, device)
    own = rate(lambda: images.batches(torch.randperm(len(images)).split(BATCH), augment=True), device)
    plain, workers = max((plain_rate(pixels, workers, device), workers) for workers in (0, cores()))
    row = {
        "noisyrep": round(own),
        "dataloader": round(plain),
        "workers": workers,
        "ratio": round(own / plain, 1),
        "hardware": hardware() if device == "cpu" else f"{torch.cuda.get_device_name(device)}, {hardware()}",
    }
    print(row, flush=True)
    save([row], options.out / "input_speed.csv")


if __name__ == "__main__":
    main()
