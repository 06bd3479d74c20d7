"""Everything that can leave a site, by kind of study, each with the rule that protects it.

Each kind has a file with its outputs and its questions, and `common.py` has the outputs that several share. The
approval text, `--dry-run` and the manual's table are made from their words, so those are written for a data protection
officer.
"""

from fedjax_ssp.config import Config
from fedjax_ssp.disclosure.studies.declarations import STATUS, Output, StudyKind
from fedjax_ssp.disclosure.studies.describe import DESCRIBE
from fedjax_ssp.disclosure.studies.evaluate import EVALUATE
from fedjax_ssp.disclosure.studies.protocol import OF_PROTOCOL
from fedjax_ssp.disclosure.studies.regression import REGRESSION
from fedjax_ssp.disclosure.studies.train import NOT_WITH_TRAINER, TRAIN
from fedjax_ssp.disclosure.study_names import PROTOCOL

STUDIES: dict[str, StudyKind] = {study.name: study for study in (DESCRIBE, REGRESSION, EVALUATE, TRAIN)}
_OUTPUTS_BY_KIND = {name: study.outputs for name, study in STUDIES.items()} | {PROTOCOL: list(OF_PROTOCOL)}
OUTPUTS = tuple(dict.fromkeys(output for outputs in _OUTPUTS_BY_KIND.values() for output in outputs))


def outputs_of(kind: str, config: Config) -> list[Output]:
    """Return all that may leave a site in a study. For an unknown kind of study, that is only the site's status."""
    possible = _OUTPUTS_BY_KIND.get(kind, [STATUS])
    if kind == TRAIN.name and config.model.trainer:
        possible = [output for output in possible if output not in NOT_WITH_TRAINER]
    return [output for output in possible if all(condition.holds(config) for condition in output.conditions)]
