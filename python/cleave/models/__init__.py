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
from cleave.models.features import Features as Features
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
