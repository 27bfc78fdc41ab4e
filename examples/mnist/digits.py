"""The command line and the data that both MNIST examples share."""

import argparse
import itertools

import numpy as np

BATCH = 100  # over all ranks


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", help="CSV, which may be gzipped: 784 pixels, then the digit")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save", metavar="FILE", help="for the weights, as .npz")
    return parser.parse_args()


def load(path):
    """The images and digits to train on, and those of the fifth that is held out."""
    table = np.random.default_rng(0).permutation(np.loadtxt(path, delimiter=",", dtype=np.int64))
    test, train = np.split(table, [len(table) // 5])
    return [(part[:, :-1].astype(np.float32) / 255, part[:, -1]) for part in (train, test)]


def batches(images, digits, steps, rank, ranks):
    """This rank's part of each batch."""
    starts = itertools.cycle(range(0, len(images) - BATCH + 1, BATCH))
    for start in itertools.islice(starts, steps):
        own = slice(start + rank, start + BATCH, ranks)
        yield images[own], digits[own]


def report(arguments, scores, digits, weights):
    print(f"accuracy {np.mean(scores.argmax(1) == digits):.4f}")
    if arguments.save:
        np.savez(arguments.save, **weights)
