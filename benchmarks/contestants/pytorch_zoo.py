"""A model of the zoo in PyTorch on all cores: eager, or with its dense part compiled."""

import sys
from collections.abc import Sequence

import torch
import workload as w
import zoo
from pytorch_local import sparse_embedding
from torch import Tensor
from torch.nn import functional


class Network(torch.nn.Module):
    """The zoo's verbs. The first call makes the layers, and later calls take them in turn."""

    relu, gelu = staticmethod(functional.relu), staticmethod(functional.gelu)
    sigmoid, concat = staticmethod(torch.sigmoid), staticmethod(torch.cat)
    expand = staticmethod(torch.unsqueeze)

    def __init__(self, model: zoo.Model) -> None:
        super().__init__()
        self.logit = model.logit
        self.layers = torch.nn.ModuleList()
        self.used = 0

    def forward(self, *inputs: Tensor | None) -> Tensor:
        self.used = 0
        return self.logit(self, zoo.Inputs(*inputs))

    def next_layer(self, kind: type[torch.nn.Module], *sizes: int) -> torch.nn.Module:
        if self.used == len(self.layers):
            self.layers.append(kind(*sizes))
        self.used += 1
        return self.layers[self.used - 1]

    def linear(self, x: Tensor, width: int) -> Tensor:
        return self.next_layer(torch.nn.Linear, x.shape[-1], width)(x)

    def norm(self, x: Tensor) -> Tensor:
        return self.next_layer(torch.nn.LayerNorm, x.shape[-1])(x)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def flatten(self, x: Tensor) -> Tensor:
        return x.flatten(1)

    def sum(self, x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        return x.sum(axis, keepdims)

    def take(self, x: Tensor, places: Sequence[int]) -> Tensor:
        if len(set(places)) == 1:  # a view, as a user of PyTorch would write it
            return x[:, places[0], None].expand(-1, len(places), -1)
        return x.index_select(1, torch.tensor(places))

    def scores(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b.transpose(1, 2)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        one_head = (x[:, None] for x in (query, key, value))
        return functional.scaled_dot_product_attention(*one_head)[:, 0]


def main() -> None:
    parser = zoo.argument_parser(__doc__)
    parser.add_argument("--compiled", action="store_true")
    args = parser.parse_args()
    model = zoo.MODELS[args.workload]
    rows = sparse_embedding(args.dim)
    first = sparse_embedding(1) if model.reads_first else None

    def inputs(feed: dict[str, Tensor]) -> zoo.Inputs:
        history = rows(feed["history"]) if model.reads_history else None
        return zoo.Inputs(feed["dense"], rows(feed["ids"]), first and first(feed["ids"]), history)

    network = Network(model)
    ids = {"ids": w.SLOTS, "history": zoo.HISTORY}
    sample = {name: torch.zeros(1, count, dtype=torch.int64) for name, count in ids.items()}
    network(*inputs(sample | {"dense": torch.zeros(1, w.DENSE)}))
    optimizers = [
        torch.optim.Adagrad([table.weight for table in (rows, first) if table], w.RATE),
        torch.optim.Adagrad(network.parameters(), w.RATE, fused=True),
    ]
    forward = torch.compile(network) if args.compiled else network

    def train(feeds: list[zoo.Feed]) -> None:
        for arrays in feeds:
            feed = {name: torch.from_numpy(array) for name, array in arrays.items()}
            with torch.autocast("cpu", enabled=args.bfloat16):
                logit = forward(*inputs(feed))
            loss = functional.binary_cross_entropy_with_logits(logit.float(), feed["label"])
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        if not loss.isfinite():
            sys.exit(f"the loss is {loss}")

    zoo.measure(args, train)


if __name__ == "__main__":
    main()
