"""Train a small convolutional network to read handwritten digits.

By default it uses the 1,797 digits that ship with scikit-learn (Alpaydin and Kaynak), so it needs
no network. With --data it reads MNIST (LeCun, Cortes and Burges) from its four idx files.
"""

import argparse
import gzip
import time
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset


def read_idx(folder: Path, part: str, content: str, rank: int) -> torch.Tensor:
    """One of MNIST's files, gzipped or not, under either of its usual spellings."""
    name = f"{part}-{content}-idx{rank}-ubyte"
    files = (path for path in sorted(folder.glob("*")) if path.is_file())
    found = [f for f in files if f.name.lower().removesuffix(".gz").replace(".", "-") == name]
    if not found:
        raise SystemExit(f"{folder} has no {name} or {name}.gz; --data needs MNIST's four files")
    try:
        with (gzip.open if found[0].suffix.lower() == ".gz" else open)(found[0], "rb") as file:
            raw = file.read()
        shape = np.frombuffer(raw, ">u4", count=rank, offset=4)
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + 4 * rank).reshape(shape))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise SystemExit(f"{found[0]} is damaged ({error}); download it again") from error


def load_mnist(folder: Path, part: str) -> TensorDataset:
    images, labels = read_idx(folder, part, "images", 3), read_idx(folder, part, "labels", 1)
    return TensorDataset(images.unsqueeze(1) / 255, labels.long())


def load_small_digits() -> tuple[TensorDataset, TensorDataset]:
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise SystemExit("run `python -m pip install scikit-learn`, or pass --data DIR") from error
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    images = F.interpolate(images, size=28, mode="bilinear")
    labels = torch.tensor(digits.target, dtype=torch.int64)
    held_out = torch.arange(len(labels)) % 5 == 0
    return (
        TensorDataset(images[~held_out], labels[~held_out]),
        TensorDataset(images[held_out], labels[held_out]),
    )


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(800, 10),
    )


def train(
    model: nn.Module, loader: DataLoader, optimizer: torch.optim.Optimizer, device: torch.device
) -> float:
    model.train()
    total = 0.0
    for images, labels in loader:
        images, labels = images.to(device), labels.to(device)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        total += loss.item() * len(labels)
    return total / len(loader.dataset)


@torch.no_grad()
def evaluate(model: nn.Module, loader: DataLoader, device: torch.device) -> float:
    model.eval()
    correct = 0
    for images, labels in loader:
        images, labels = images.to(device), labels.to(device)
        correct += (model(images).argmax(dim=1) == labels).sum().item()
    return correct / len(loader.dataset)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="a folder with MNIST's idx files")
    parser.add_argument("--epochs", type=positive, default=10)
    parser.add_argument("--batch-size", type=positive, help="default: 256 for MNIST, else 32")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if args.data:
        folder = args.data.expanduser()
        train_set, test_set = load_mnist(folder, "train"), load_mnist(folder, "t10k")
    else:
        train_set, test_set = load_small_digits()
    batch_size = args.batch_size or (256 if args.data else 32)
    # Indexing the tensors once a batch is far quicker than once a sample.
    batches = BatchSampler(RandomSampler(train_set), batch_size, drop_last=False)
    train_loader = DataLoader(train_set, sampler=batches, batch_size=None)
    test_loader = DataLoader(test_set, batch_size=500)

    model = make_model().to(device)
    optimizer = torch.optim.Adadelta(model.parameters(), lr=1.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs, eta_min=0.3)
    print(f"training on {len(train_set)} digits, testing on {len(test_set)}")
    for epoch in range(1, args.epochs + 1):
        start = time.perf_counter()
        loss = train(model, train_loader, optimizer, device)
        accuracy = evaluate(model, test_loader, device)
        schedule.step()
        seconds = time.perf_counter() - start
        print(f"epoch {epoch:2}  loss {loss:.4f}  test accuracy {accuracy:.2%}  {seconds:.1f} s")


if __name__ == "__main__":
    main()
