"""MNIST as a Cleave program. Run it alone, or: mpirun -n 2 python with_cleave.py mnist.csv.gz"""

import digits

import cleave
from cleave import nn, optim

arguments = digits.parse_arguments(__doc__)
train, (test_images, test_digits) = digits.load(arguments.data)

with cleave.Program() as program:
    hidden = nn.relu(nn.linear(cleave.input("image", [None, 784]), 128, name="hidden"))
    scores = nn.linear(hidden, 10, name="scores")
    loss = nn.mean(nn.softmax_cross_entropy(scores, cleave.input("digit", [None], "int64")))
    optim.Momentum(0.1).minimize(loss)

with cleave.Trainer(program) as trainer:
    own = digits.batches(*train, arguments.steps, trainer.rank, trainer.world_size)
    trainer.train({"image": image, "digit": digit} for image, digit in own)
    if trainer.rank == 0:
        names = ["hidden.weight", "hidden.bias", "scores.weight", "scores.bias"]
        names += [f"{name}.momentum_buffer" for name in names]
        predicted = trainer.predict({"image": test_images}, ["scores"])["scores"]
        digits.report(arguments, predicted, test_digits, {n: trainer.read(n) for n in names})
