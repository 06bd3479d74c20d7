"""The regression families that `method.name = "newton"` fits. To add one, define a `Family` and list it here."""

from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.errors import Declined, suggest
from fedjax_ssp.models.families.cox import COX
from fedjax_ssp.models.families.family import Family
from fedjax_ssp.models.families.linear import LINEAR
from fedjax_ssp.models.families.logistic import LOGISTIC
from fedjax_ssp.models.families.poisson import POISSON

FAMILIES = {family.name: family for family in (LINEAR, LOGISTIC, COX, POISSON)}


def family_named(name: str) -> Family:
    """Return the family that `model.family` names."""
    if name not in FAMILIES:
        raise Declined(
            f"model.family: must be one of {', '.join(FAMILIES)}, not {name[:80]!r}.{suggest(name, FAMILIES)}"
        )
    return FAMILIES[name]


def family_of(encoding: Encoding, name: str | None) -> Family:
    """Return a model's family: the one that `model.family` names, or else the usual one for its kind of label."""
    if encoding.labels.time_column:
        usual = COX
    elif encoding.classes:
        usual = LOGISTIC
    else:
        usual = LINEAR
    family = usual if name is None else family_named(name)
    if family.task != usual.task:
        raise Declined(f"model.family: {family.name} needs {family.outcome}, but the label is read as {usual.outcome}")
    return family
