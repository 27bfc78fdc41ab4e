"""PyTorch in one process, with its own table, FBGEMM's, or one on Cleave's pservers."""

import itertools

import torch
import workload as w


def sparse_embedding(dim: int) -> torch.nn.Embedding:
    table = torch.nn.Embedding(w.ROWS, dim, sparse=True)
    torch.nn.init.normal_(table.weight, std=w.ROW_DEVIATION)
    return table


def plain_table():
    """Returns the lookup, and the optimizers that it needs."""
    table = sparse_embedding(w.DIM)
    return lambda ids: table(ids).flatten(1), [torch.optim.Adagrad(table.parameters(), w.RATE)]


def fused_table():
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(n, w.DIM, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for n in w.CARDINALITIES],
        optimizer=ops.OptimType.EXACT_ADAGRAD,
        learning_rate=w.RATE,
        eps=1e-10,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
        device="cpu",
    )
    for weight in tables.split_embedding_weights():
        weight.normal_(std=w.ROW_DEVIATION)
    first_ids = torch.tensor(w.FIRST_IDS)
    offsets = torch.arange(w.SLOTS * w.BATCH + 1)
    return lambda ids: tables((ids - first_ids).T.flatten(), offsets), []


def distributed_table():
    import cleave.torch

    rows = {
        "optimizer": cleave.optim.Adagrad(w.RATE),
        "init": cleave.init.normal(0, w.ROW_DEVIATION),
    }
    table = cleave.torch.Embedding(w.ROWS, w.DIM, **rows)
    return lambda ids: table(ids).flatten(1), []


TABLES = {"plain": plain_table, "fbgemm": fused_table, "cleave": distributed_table}


def main():
    parser = w.argument_parser(__doc__)
    parser.add_argument("--table", choices=TABLES, default="plain")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", default="cpu", help="of the plain table and the layers")
    parser.add_argument("--joined", type=int, default=1, help="batches in one step")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    layers = []
    with torch.device(args.device):  # a lasting default would slow every call down
        lookup, optimizers = TABLES[args.table]()
        for shape in itertools.pairwise(w.widths(args.workload)):
            layers += [torch.nn.Linear(*shape), torch.nn.ReLU(inplace=True)]
            torch.nn.init.xavier_uniform_(layers[-2].weight)
            torch.nn.init.zeros_(layers[-2].bias)
    mlp = torch.nn.Sequential(*layers[:-1])
    optimizers.append(
        torch.optim.Adagrad(mlp.parameters(), w.RATE, fused=args.device == "cpu" or None)
    )

    def loss(*batch):
        ids, dense, label = (torch.from_numpy(array).to(args.device) for array in batch)
        logit = mlp(torch.cat([lookup(ids), dense], 1))
        return torch.nn.functional.binary_cross_entropy_with_logits(logit, label)

    def train(batches):
        for batch in batches:
            loss(*batch).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        mlp[0].bias[0].item()  # waits for a GPU

    w.measure(args.folder, 0, train, test=lambda *batch: loss(*batch).item(), joined=args.joined)


if __name__ == "__main__":
    main()
