"""`cleave serve` moves from save to save."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

from support.command import wait_until
from support.serving import Server, ask, predicted, train


def train_until(step, run, logs):
    return train(run, logs, "--label", "click", "--max-steps", step)


def test_each_answer_is_that_of_the_step_that_it_names(logs, rows, tmp_path):
    def client():
        replies = []
        with server.connect() as connection:
            while not done.wait(0.002):
                status, reply = ask(connection, "/predict", {"rows": rows[:8]})
                assert status == 200, reply
                replies.append(reply)
                answered.add(reply["step"])
        return replies

    run, done, answered, scores = tmp_path / "run", threading.Event(), set(), {}
    with Server(run, "--wait") as server, ThreadPoolExecutor(2) as pool:
        server.running_until(lambda: "waiting for the first save" in server.stderr)
        clients = [pool.submit(client) for _ in range(2)]
        try:
            for step in (5, 10, 15):
                scores[step] = predicted(train_until(step, run, logs), rows[:8])
                wait_until(lambda step=step: step in answered or clients[0].done())
        finally:
            done.set()
        for replies in (each.result() for each in clients):
            assert all(reply["predictions"] == scores[reply["step"]] for reply in replies)
            assert replies == sorted(replies, key=lambda reply: reply["step"])
        assert answered == set(scores)
        assert server.metric("refreshes_total") == 2


def copy_new_save(source, target, change):
    """As a job writes it, with the list of saves last."""
    for path in source.rglob("*"):
        copy = target / path.relative_to(source)
        if path.is_file() and path.parent != source and not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            data = path.read_bytes()
            copy.write_bytes(change(data) if path.suffix == ".safetensors" else data)
    shutil.copy(source / "manifest.json", draft := target / "draft")
    draft.replace(target / "manifest.json")


def with_flipped_values(data):
    start = 8 + int.from_bytes(data[:8], "little")
    return data[:start] + bytes(byte ^ 1 for byte in data[start:])


def test_a_damaged_save_leaves_the_old_one_serving(logs, rows, tmp_path):
    run = train_until(5, tmp_path / "run", logs)
    ahead = shutil.copytree(run, tmp_path / "ahead")
    with Server(run) as server, Server(run, "--no-refresh") as fixed:
        before = server.predict(rows)
        assert fixed.predict(rows) == before
        train_until(10, ahead, logs)
        copy_new_save(ahead / "checkpoint", run / "checkpoint", with_flipped_values)
        wait_until(lambda: server.metric("refresh_failures_total") >= 2)
        assert server.predict(rows) == before
        assert server.ask("/v2/health/ready")[0] == 200
        assert server.stderr.count("the server stays at step 5") == 1

        for path in (ahead / "checkpoint").rglob("*.safetensors"):
            shutil.copy(path, run / path.relative_to(ahead))
        wait_until(lambda: server.metric("step") == 10)
        assert server.predict(rows)["predictions"] == predicted(ahead, rows)
        assert fixed.predict(rows) == before
