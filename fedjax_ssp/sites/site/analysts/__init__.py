"""A site's side of the analyses: it checks each question's arguments, and answers from the approved rows."""

from fedjax_ssp.sites.site.analysts.analyst import Analyst
from fedjax_ssp.sites.site.analysts.describe import DescribeAnalyst
from fedjax_ssp.sites.site.analysts.evaluate import EvaluateAnalyst
from fedjax_ssp.sites.site.analysts.regression import RegressionAnalyst
from fedjax_ssp.sites.site.study import ApprovedStudy

_ANALYSTS: dict[str, type[Analyst]] = {
    analyst.analysis.name: analyst for analyst in (DescribeAnalyst, RegressionAnalyst, EvaluateAnalyst)
}


def open_analyst(study: ApprovedStudy) -> Analyst:
    """Return what answers an approved study of any kind but training."""
    return _ANALYSTS[study.kind](study)
