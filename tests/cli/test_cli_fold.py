"""`cleave fold` on the folder of a run."""

import shutil

import cleave
from cleave.cli import main
from support.serving import events, predicted, train, write_lines


def test_the_copy_of_a_run_predicts_and_resumes_without_it(tmp_path, capsys):
    run, copy, rows = tmp_path / "run", tmp_path / "copy", events(9, seed=1)
    logs = write_lines(tmp_path / "events.jsonl", events(320, seed=0))
    halfway = predicted(train(run, logs, "--label", "click", "--max-steps", 5), rows)
    assert main(["fold", str(run), str(copy)]) == 0
    for source in (run, run / "checkpoint"):
        assert main(["fold", str(source), str(run)]) == 2
        assert "already holds a run" in capsys.readouterr().err
    finished = predicted(train(run, logs, "--label", "click"), rows)
    shutil.rmtree(run)

    assert cleave.Checkpoint(copy).step == 5
    assert predicted(copy, rows) == halfway != finished
    assert predicted(train(copy, logs, "--label", "click"), rows) == finished
