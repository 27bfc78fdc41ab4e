"""Ready-made models. Each is a page of builder code, meant to be copied and changed.

A model takes `Features` and gives a `Program` with an optimizer, the outputs "prediction" and
"loss", and the metrics of its task.
"""

import inspect
from collections.abc import Callable, Mapping
from types import MappingProxyType

from cleave._core import Error, Program
from cleave.models.behaviour import din as din
from cleave.models.behaviour import two_tower as two_tower
from cleave.models.deep import ctr_dnn as ctr_dnn
from cleave.models.deep import dcn as dcn
from cleave.models.deep import deepfm as deepfm
from cleave.models.deep import dlrm as dlrm
from cleave.models.deep import mlp as mlp
from cleave.models.deep import wide_deep as wide_deep
from cleave.models.features import CRITEO as CRITEO
from cleave.models.features import EVENTS as EVENTS
from cleave.models.features import Features as Features
from cleave.models.features import Label as Label
from cleave.models.interactions import autoint as autoint
from cleave.models.interactions import finalmlp as finalmlp
from cleave.models.interactions import masknet as masknet
from cleave.models.interactions import xdeepfm as xdeepfm
from cleave.models.multitask import esmm as esmm
from cleave.models.multitask import mmoe as mmoe
from cleave.models.multitask import ple as ple
from cleave.models.multitask import shared_bottom as shared_bottom
from cleave.models.sequences import bst as bst
from cleave.models.sequences import hstu as hstu
from cleave.models.sequences import sasrec as sasrec
from cleave.models.shallow import ffm as ffm
from cleave.models.shallow import fm as fm
from cleave.models.shallow import linear_regression as linear_regression
from cleave.models.shallow import logistic_regression as logistic_regression
from cleave.models.shallow import matrix_factorization as matrix_factorization

MODELS: Mapping[str, Callable[..., Program]] = MappingProxyType(
    {
        "linear": linear_regression,
        "logistic": logistic_regression,
        "mlp": mlp,
        "fm": fm,
        "wide_deep": wide_deep,
        "ctr_dnn": ctr_dnn,
        "deepfm": deepfm,
        "dcn": dcn,
        "dlrm": dlrm,
        "mf": matrix_factorization,
        "din": din,
        "two_tower": two_tower,
        "ffm": ffm,
        "autoint": autoint,
        "xdeepfm": xdeepfm,
        "masknet": masknet,
        "finalmlp": finalmlp,
        "shared_bottom": shared_bottom,
        "mmoe": mmoe,
        "ple": ple,
        "esmm": esmm,
        "sasrec": sasrec,
        "bst": bst,
        "hstu": hstu,
    }
)


def build(name: str, features: Features, **options: object) -> Program:
    """One of `MODELS`, by name. An option that is None keeps the model's default."""
    if name not in MODELS:
        raise Error(f"there is no model {name!r}; the models are {', '.join(MODELS)}")
    given = {option: value for option, value in options.items() if value is not None}
    known = list(inspect.signature(MODELS[name]).parameters)[1:]
    for option in given:
        if option not in known:
            raise Error(f"{name} has no option {option!r}; its options are {', '.join(known)}")
    return MODELS[name](features, **given)
