"""Train a small Gluon network on Fashion-MNIST, to over 80% accuracy.

pip install ".[mxnet]"
sudo apt install dataset-fashion-mnist
python examples/train_gluon.py /usr/share/datasets/fashion-mnist
"""

import argparse

# First, because it is what lets MXNet be imported on a current NumPy.
from feedline.gluon import DataLoader
from feedline.sources import FashionMNIST

# isort: split
import mxnet as mx
from mxnet import autograd, gluon
from mxnet.gluon import nn
from mxnet.gluon.data.vision.transforms import ToTensor


def build_network() -> nn.HybridSequential:
    network = nn.HybridSequential()
    network.add(
        nn.Conv2D(16, kernel_size=5, strides=2, activation="relu"),
        nn.MaxPool2D(),
        nn.Dense(128, activation="relu"),
        nn.Dense(10),
    )
    network.initialize(mx.init.Xavier())
    network.hybridize()
    return network


def accuracy(network: nn.HybridSequential, loader: DataLoader) -> float:
    metric = mx.metric.Accuracy()
    for images, labels in loader:
        metric.update(labels, network(images))
    return metric.get()[1]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a Gluon network on Fashion-MNIST.")
    parser.add_argument("root", help="the folder with Fashion-MNIST's four idx files")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()

    training = FashionMNIST(options.root, train=True).transform_first(ToTensor())
    test = FashionMNIST(options.root, train=False).transform_first(ToTensor())
    training_loader = DataLoader(
        training, options.batch_size, shuffle=True, num_workers=options.workers, seed=0
    )
    test_loader = DataLoader(test, options.batch_size, num_workers=options.workers)

    mx.random.seed(0)
    network = build_network()
    loss_of = gluon.loss.SoftmaxCrossEntropyLoss()
    trainer = gluon.Trainer(network.collect_params(), "adam", {"learning_rate": 0.002})
    for epoch in range(1, options.epochs + 1):
        for images, labels in training_loader:
            with autograd.record():
                loss = loss_of(network(images), labels)
            loss.backward()
            trainer.step(len(images))
            loss.wait_to_read()  # Otherwise the loop would queue up the whole epoch ahead of the engine.
        print(f"epoch {epoch}: test accuracy {accuracy(network, test_loader):.1%}")


if __name__ == "__main__":
    main()
