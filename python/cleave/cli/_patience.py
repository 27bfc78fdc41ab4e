"""Keeps a job's best model as its checkpoint, and tells when training no longer helps."""

import math

import cleave
from cleave.cli._run_folder import RunFolder, has_save, read_json, write_json


class Patience:
    """Every trainer has one, and they agree. It goes on from the folder after a restart."""

    def __init__(self, epochs: int, folder: RunFolder) -> None:
        self.folder = folder
        self._epochs = epochs
        self.best_epoch, self._least = 0, math.inf
        self._epoch = self.step = 0  # that were judged last
        self.catch_up()

    def catch_up(self) -> None:
        """Reads the last verdict, which a trainer that replaces another may have missed."""
        folder = self.folder
        if folder.best.exists() and has_save(folder.checkpoint):
            match read_json(folder.best):
                case {
                    "best_epoch": int(best),
                    "badness": float(least),
                    "epoch": int(epoch),
                    "step": int(step),
                }:
                    if epoch > self._epoch:
                        self.best_epoch, self._least = best, least
                        self._epoch, self.step = epoch, step
                case _:
                    raise cleave.Error(f"{folder.best} is damaged")

    @property
    def is_over(self) -> bool:
        return self._epoch - self.best_epoch >= self._epochs

    def judge(self, trainer: cleave.Trainer, epoch: int, badness: float) -> None:
        """A joint call."""
        if not math.isfinite(badness):
            raise cleave.Error(
                "--patience has nothing to watch: the held-out samples give no finite figure"
            )
        self.catch_up()
        self._epoch, self.step = epoch, trainer.steps
        if badness < self._least:
            trainer.save(self.folder.checkpoint)
            self.best_epoch, self._least = epoch, badness
        # Every trainer writes it, since any of them may have died.
        best = {"best_epoch": self.best_epoch, "badness": self._least}
        write_json(self.folder.best, best | {"epoch": epoch, "step": self.step})
