"""Charges a site's steps under DP-SGD to its privacy account."""

import logging

from fedjax_ssp.config import Config
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.deploy.worker import Worker
from fedjax_ssp.privacy.differential import spent_at_start
from fedjax_ssp.setup.workload import job_steps
from fedjax_ssp.sites.differential_privacy.account import Account
from fedjax_ssp.transforms.privacy.accounting import Mechanism, mechanism_for

_log = logging.getLogger(__name__)


class PrivacyAccountant:
    """A site's account, during one run."""

    _mechanism: Mechanism

    def __init__(self, account: Account, config: Config, run: str) -> None:
        self._account = account
        self._config = config
        self._privacy = config.privacy
        self._run = run

    def join_run(self, examples: int) -> None:
        """Refuse a new run, unless the budget pays for a job on so many training examples."""
        local = self._config.local
        planned = mechanism_for(self._privacy, local.batch_size, examples, spent_at_start(self._config, Rules()))
        self._account.join(self._run, planned, self._privacy, job_steps(local, examples))

    def begin(self, worker: Worker) -> int:
        """Note the sampling rate and the noise that the worker uses. Return how many such steps are left."""
        assert worker.budgets
        self._mechanism = worker.budgets.mechanisms[0]
        left = self._account.steps_left(self._mechanism, self._privacy)
        _log.info(
            "Epsilon %.4g of %g is spent. The rest pays for %s steps, at noise %.4g.",
            self._account.epsilon(self._privacy.delta),
            self._privacy.epsilon,
            f"{left:,}",
            self._mechanism.noise,
        )
        return left

    def spend(self, steps: int) -> None:
        self._account.spend(self._mechanism, steps, self._privacy)

    def settle(self) -> float:
        """Save the account, and return the epsilon that it has spent in all."""
        self._account.save()
        return self._account.epsilon(self._privacy.delta)
