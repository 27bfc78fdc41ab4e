"""MNIST as a PyTorch convnet. Run it alone, or: mpirun -n 2 python with_torch.py mnist.csv.gz"""

import digits
import torch
from torch import nn

import cleave.torch as hvd

arguments = digits.parse_arguments(__doc__)
train, (test_images, test_digits) = digits.load(arguments.data)

torch.manual_seed(hvd.rank())
model = nn.Sequential(
    nn.Unflatten(1, (1, 28, 28)),
    *(nn.Conv2d(1, 8, 5), nn.Tanh(), nn.AvgPool2d(2)),
    *(nn.Conv2d(8, 16, 5), nn.Tanh(), nn.AvgPool2d(2)),
    nn.Flatten(),
    nn.Linear(256, 10),
)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

for image, digit in digits.batches(*train, arguments.steps, hvd.rank(), hvd.size()):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.from_numpy(image)), torch.from_numpy(digit)).backward()
    optimizer.step()

if hvd.rank() == 0:
    weights = model.state_dict()
    for name, parameter in model.named_parameters():
        weights[f"{name}.momentum_buffer"] = optimizer.state[parameter]["momentum_buffer"]
    with torch.no_grad():
        digits.report(arguments, model(torch.from_numpy(test_images)).numpy(), test_digits, weights)
