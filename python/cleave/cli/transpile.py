"""Print the programs that the trainers and pservers of a job would run."""

import argparse
import json

import cleave
from cleave.cli._arguments import WrongCall, add_json, add_mode, given, stored_path, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program", type=stored_path, help="a saved program, such as RUN/model.cleave"
    )
    for role in ("--trainers", "--pservers"):
        parser.add_argument(role, type=whole_number(1), default=1, metavar="N", help="(default: 1)")
    add_mode(parser)
    parser.add_argument(
        "--placement",
        choices=["balanced", "round_robin", "hash"],
        help="how blocks of dense parameters are dealt to pservers (default: balanced)",
    )
    parser.add_argument(
        "--min-block-size",
        type=whole_number(1),
        metavar="N",
        help="cut no parameter into blocks of fewer elements (default: 8192)",
    )
    view = parser.add_mutually_exclusive_group()
    view.add_argument(
        "--explain", action="store_true", help="print placement, memory and bytes per step instead"
    )
    view.add_argument("--dot", action="store_true", help="print a Graphviz graph instead")
    view.add_argument(
        "--dump-passes", action="store_true", help="first print the program after each pass"
    )
    parser.add_argument(
        "--optimized", action="store_true", help="print the trainers' programs as they run"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="for --optimized (default: cpu)")
    parser.add_argument(
        "--fetch", action="append", metavar="NAME", help="for --optimized: a value that steps give"
    )
    parser.add_argument(
        "--batch-size",
        type=whole_number(1),
        default=1024,
        metavar="N",
        help="for --explain (default: 1024)",
    )
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    if args.mode == "sync" and args.max_lead is not None:
        raise WrongCall("--max-lead needs --mode async")
    if (args.fetch or args.device) and not args.optimized:
        raise WrongCall("--fetch and --device need --optimized")
    if args.optimized and (args.explain or args.dot):
        raise WrongCall("--explain and --dot show the plan, which --optimized does not change")
    sections: list[tuple[str, str]] = []
    options = given(
        args, ["trainers", "pservers", "mode", "max_lead", "placement", "min_block_size"]
    )
    if args.dump_passes:
        options["dump"] = lambda name, text: sections.append((f"after {name}", text))
    plan = cleave.transpile(cleave.Program.load(args.program), **options)

    if args.explain or args.dot:
        key = "dot" if args.dot else "explain"
        text = plan.dot() if args.dot else plan.explain(batch_size=args.batch_size)
        print(json.dumps({key: text}) if args.json else text.rstrip("\n"))
        return
    for i in range(args.trainers):
        if args.optimized:
            program = plan.optimized_program(i, args.fetch or [], args.device or "cpu")
        else:
            program = plan.trainer_program(i)
        sections.append((f"trainer {i}", str(program)))
    sections += [(f"pserver {i}", str(plan.pserver_program(i))) for i in range(args.pservers)]
    if args.json:
        print(json.dumps({"programs": [{"name": name, "text": text} for name, text in sections]}))
    else:
        print("\n\n".join(f"# {name}\n{text.rstrip()}" for name, text in sections))
