"""A model of the zoo in `Trainer(program)`, with default settings."""

import argparse
from collections.abc import Sequence

import workload as w
import zoo

import cleave
from cleave import Variable, nn, optim


class Verbs:
    linear, norm = staticmethod(nn.linear), staticmethod(nn.layer_norm)
    relu, gelu, sigmoid = staticmethod(nn.relu), staticmethod(nn.gelu), staticmethod(nn.sigmoid)
    softmax, sum = staticmethod(nn.softmax), staticmethod(nn.sum)
    flatten, expand = staticmethod(nn.flatten), staticmethod(nn.expand_dims)
    concat = staticmethod(nn.concat)

    def take(self, x: Variable, places: Sequence[int]) -> Variable:
        return nn.take(x, 1, places)

    def scores(self, a: Variable, b: Variable) -> Variable:
        return nn.matmul(a, b, transpose_b=True)

    def attend(self, query: Variable, key: Variable, value: Variable) -> Variable:
        return nn.softmax(self.scores(query, key) * query.shape[2] ** -0.5) @ value


def program_of(args: argparse.Namespace) -> cleave.Program:
    model = zoo.MODELS[args.workload]
    with cleave.Program(seed=1) as program:
        ids = cleave.input("ids", [None, w.SLOTS], "int64")
        table = cleave.table("emb", args.dim)
        lookups = {"rows": nn.lookup(table, ids)}
        if model.reads_first:
            lookups["first"] = nn.lookup(cleave.table("first", 1), ids)
        if model.reads_history:
            history = cleave.input("history", [None, zoo.HISTORY], "int64")
            lookups["history"] = nn.lookup(table, history)
        logit = model.logit(Verbs(), zoo.Inputs(cleave.input("dense", [None, w.DENSE]), **lookups))
        losses = nn.sigmoid_cross_entropy(logit, cleave.input("label", [None, 1]))
        optim.Adagrad(w.RATE).minimize(nn.mean(losses, name="loss"))
    return program


def main() -> None:
    args = zoo.argument_parser(__doc__).parse_args()
    options = {"precision": "bfloat16"} if args.bfloat16 else {}
    with cleave.Trainer(program_of(args), **options) as trainer:
        zoo.measure(args, trainer.train, trainer.rank)


if __name__ == "__main__":
    main()
