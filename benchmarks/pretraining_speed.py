"""Strong augmentation and a step of pretraining, in noisyrep and by the usual recipe.

The usual recipe is torchvision's per-image transforms under a DataLoader, with the quicker of no workers and
one for each core, and lightly's NTXentLoss in a plain float32 loop. Both train ResNet-34 with the small stem
on random 32 × 32 pixels. On a GPU that is the full network on 50,000 images in batches of 512. Run it on an
idle machine. The aim for an H100 is 5 s for an epoch of SimCLR.
"""

import argparse
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from common import RESULTS, hardware, save
from input_speed import PREPROCESSING
from lightly.loss import NTXentLoss
from lightly.models.utils import update_momentum
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from training_speed import timed

from noisyrep.base.device import cores, pick_device
from noisyrep.data.batches import images_from_pictures
from noisyrep.models.networks import make_network
from noisyrep.ssl.augmentation import strong_views
from noisyrep.ssl.encoder import ContrastiveEncoder
from noisyrep.training.pretraining import pretrain_encoder

STRONG = transforms.Compose(
    [
        transforms.RandomResizedCrop(32),
        transforms.RandomHorizontalFlip(),
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        transforms.RandomGrayscale(0.2),
        transforms.ToTensor(),
        transforms.Normalize(PREPROCESSING.mean, PREPROCESSING.std),
    ]
)


class Pairs(Dataset):
    def __init__(self, count: int) -> None:
        self.pixels = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8)

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = Image.fromarray(self.pixels[row])
        return STRONG(image), STRONG(image)

    def batches(self, size: int, workers: int, device: str):
        for views in DataLoader(
            self, size, True, num_workers=workers, drop_last=True, pin_memory=device != "cpu"
        ):
            yield [view.to(device, non_blocking=True) for view in views]


def augmentation(count: int, device: str) -> dict:
    pairs = Pairs(count)
    images = images_from_pictures(pairs.pixels, PREPROCESSING, device)

    def ours() -> None:
        for x in images.batches(torch.randperm(count).split(512), augment=False):
            strong_views(x, PREPROCESSING), strong_views(x, PREPROCESSING)

    def theirs(workers: int) -> float:
        return timed(lambda: sum(1 for _ in pairs.batches(512, workers, device)), device)

    seconds = min(timed(ours, device) for _ in range(2)), min(map(theirs, (0, cores()) * 2))
    return {"what": "two strong views", "images": count, "batch": 512, "seconds": seconds}


class Usual:
    def __init__(self, method: str, body: torch.nn.Module, n_features: int, device: str) -> None:
        self.model, self.moco, self.device = (
            ContrastiveEncoder(body, n_features).to(device),
            method == "moco",
            device,
        )
        if self.moco:
            self.keys, self.loss = deepcopy(self.model).requires_grad_(False), NTXentLoss(0.1, (4096, 128))
            self.optimiser = torch.optim.SGD(self.model.parameters(), 0.06, momentum=0.9, weight_decay=5e-4)
        else:
            self.loss = NTXentLoss(0.5)
            self.optimiser = torch.optim.Adam(self.model.parameters(), 1e-3, weight_decay=1e-6)

    def epoch(self, pairs: Pairs, size: int, workers: int) -> None:
        for first, second in pairs.batches(size, workers, self.device):
            if self.moco:
                update_momentum(self.model, self.keys, 0.99)
            loss = self.loss(self.model(first), (self.keys if self.moco else self.model)(second))
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()


def pretraining(method: str, width: float, count: int, size: int, device: str) -> dict:
    def network(n_classes: int):
        return make_network("resnet34-small", n_classes, width=width)

    pairs, built = Pairs(count), network(1)
    usual = Usual(method, built.body, built.head.in_features, device)
    theirs = [timed(lambda w=workers: usual.epoch(pairs, size, w), device) for workers in (0, cores(), 0)][1:]
    images = images_from_pictures(pairs.pixels, PREPROCESSING, device)
    log = pretrain_encoder(network, images, epochs=3, method=method, batch_size=size, device=device).log
    seconds = float(log["seconds"][1:].min()), min(theirs)  # each side's first epoch warms up
    return {"what": f"{method}, width {width:g}", "images": count, "batch": size, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default the best one present")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    options = parser.parse_args()
    cpu = (device := pick_device(options.device)) == "cpu"
    machine = hardware() if cpu else f"{torch.cuda.get_device_name(device)}, {hardware()}"
    sizes = [(0.125, 1024, 256), (1, 64, 64)] if cpu else [(1, 50_000, 512)]
    rows = [augmentation(10_240 if cpu else 49_664, device)]
    rows += [pretraining(method, *size, device) for size in sizes for method in ("simclr", "moco")]
    for row in rows:
        ours, theirs = row.pop("seconds")
        row |= {"noisyrep": round(ours, 2), "usual": round(theirs, 2), "ratio": round(theirs / ours, 2)}
        print(row)
    save(
        [row | {"hardware": machine} for row in rows],
        options.out / f"pretraining_speed{'' if cpu else '_gpu'}.csv",
    )


if __name__ == "__main__":
    main()
