"""The public names and signatures match their snapshot. Run this file to rewrite the snapshot."""

import inspect
from pathlib import Path

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

import mapreg
from mapreg._likelihoods import Family, Survival

SNAPSHOT = Path(__file__).parent / "data" / "interface.txt"
MODULES = (
    mapreg,
    mapreg.likelihoods,
    mapreg.priors,
    mapreg.linear_model,
    mapreg.conjugate,
    mapreg.plot,
)
INHERITED = {*dir(BaseEstimator), *dir(ClassifierMixin), *dir(RegressorMixin), *dir(UserWarning)}
FOR_THE_PIPELINE = {*dir(Survival), "squared_residuals", "log_probabilities"}  # not in the manual


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def interface():
    for module in MODULES:
        for name in sorted(module.__all__):
            member, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(member):
                continue
            made_by_users = member not in (mapreg.Posterior, mapreg.Summary, mapreg.PriorWarning)
            yield path + (signature(member) if made_by_users else "")
            for attribute in dir(member) if inspect.isclass(member) else ():
                if attribute[0] == "_" or attribute in INHERITED or attribute.endswith("_request"):
                    continue
                if issubclass(member, Family) and attribute in FOR_THE_PIPELINE:
                    continue
                value = getattr(member, attribute)
                if callable(value):
                    yield f"{path}.{attribute}{signature(value)}"
                elif hasattr(value, "__get__"):  # a property; a plain default is not documented
                    yield f"{path}.{attribute}"


def test_the_interface_is_as_released():
    assert list(interface()) == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(interface()) + "\n")
