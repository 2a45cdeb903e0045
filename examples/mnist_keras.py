"""The digit reader of mnist.py, written in Keras 3."""

import argparse
from pathlib import Path

from mnist import load_mnist, load_small_digits, positive

import gingham


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="a folder with MNIST's idx files")
    parser.add_argument("--epochs", type=positive, default=10)
    args = parser.parse_args()
    if args.data:
        parts = [load_mnist(args.data.expanduser(), part) for part in ("train", "t10k")]
    else:
        parts = load_small_digits()
    train, test = [
        (images.permute(0, 2, 3, 1).numpy(), labels.numpy())
        for images, labels in (part.tensors for part in parts)
    ]

    gingham.configure_keras()
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((28, 28, 1))])
    for channels in (16, 32):
        model.add(layers.Conv2D(channels, 3, activation="relu"))
        model.add(layers.Dropout(0.5))
        model.add(layers.MaxPooling2D())
    model.add(layers.Flatten())
    model.add(layers.Dense(10, activation="softmax"))
    model.compile(
        keras.optimizers.Adadelta(1.0), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    batch_size = 256 if args.data else 32
    model.fit(*train, batch_size=batch_size, epochs=args.epochs, verbose=2)
    _, accuracy = model.evaluate(*test, batch_size=500, verbose=0)
    print(f"test accuracy {accuracy:.2%}; {gingham.stats()}")


if __name__ == "__main__":
    main()
