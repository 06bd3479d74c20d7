"""Charges a site's count and its steps under DP-SGD to its account."""

import logging
from collections.abc import Callable

from fedjax_ssp.config import Config
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.tables.summaries import Summary
from fedjax_ssp.deploy.worker import Answer, Worker
from fedjax_ssp.features.privacy.differential import own_mechanism, spent_at_start
from fedjax_ssp.setup.workload import job_steps
from fedjax_ssp.sites.differential_privacy.account import Account
from fedjax_ssp.sites.safeguard import Guard
from fedjax_ssp.transforms.privacy.accounting import Mechanism, mechanism_for

_log = logging.getLogger(__name__)


class PrivacyAccountant(Guard):
    keeps_answers = True
    _mechanism: Mechanism

    def __init__(self, account: Account, config: Config, run: str) -> None:
        self._account, self._config, self._keys, self._run = account, config, config.privacy, run

    @staticmethod
    def if_needed(account: Account, config: Config, run: str) -> "PrivacyAccountant | None":
        return PrivacyAccountant(account, config, run) if config.privacy.level == "example" else None

    def told(self, people: int, table: Callable[[], str]) -> int:
        return self._account.noised_count(table(), self._keys, people)

    def opened(self, summary: Summary) -> None:
        local, examples = self._config.local, summary.training_examples
        planned = mechanism_for(self._keys, local.batch_size, examples, spent_at_start(self._config, Rules()))
        self._account.join(self._run, planned, self._keys, job_steps(local, examples))

    def prepared(self, worker: Worker) -> Answer:
        self._mechanism = mechanism = own_mechanism(worker.plans)
        left = self._account.steps_left(mechanism, self._keys)
        said = "Epsilon %.4g of %g is spent. The rest pays for %s steps, at noise %.4g."
        _log.info(said, self._account.epsilon(self._keys.delta), self._keys.epsilon, f"{left:,}", mechanism.noise)
        return {"steps_left": left}

    def spend(self, steps: int) -> None:
        self._account.spend(self._mechanism, steps, self._keys)

    def settled(self) -> Answer:
        self._account.save()
        return {"epsilon": self._account.epsilon(self._keys.delta)}
