"""Charges a site's steps under DP-SGD to its account."""

import logging

from fedjax_ssp.config import Config
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.deploy.sites.privacy.account import Account
from fedjax_ssp.features import Plans
from fedjax_ssp.features.privacy.differential import own_mechanism, spent_at_start
from fedjax_ssp.setup.workload import job_steps
from fedjax_ssp.transforms.privacy.accounting import Mechanism, mechanism_for

_log = logging.getLogger(__name__)


class Spender:
    mechanism: Mechanism

    def __init__(self, account: Account, config: Config, run: str, examples: int) -> None:
        self._account, self._keys = account, config.privacy
        planned = mechanism_for(self._keys, config.local.batch_size, examples, spent_at_start(config, Rules()))
        account.join(run, planned, self._keys, job_steps(config.local, examples))

    @staticmethod
    def if_needed(account: Account, config: Config, run: str, examples: int) -> "Spender | None":
        return Spender(account, config, run, examples) if config.privacy.level == "example" else None

    def start(self, plans: Plans) -> dict[str, int]:
        self.mechanism = mechanism = own_mechanism(plans)
        left = self._account.steps_left(mechanism, self._keys)
        said = "Epsilon %.4g of %g is spent. The rest pays for %s steps, at noise %.4g."
        _log.info(said, self._account.epsilon(self._keys.delta), self._keys.epsilon, f"{left:,}", mechanism.noise)
        return {"steps_left": left}

    def spend(self, steps: int) -> None:
        self._account.spend(self.mechanism, steps, self._keys)

    def settled(self) -> dict[str, float]:
        """Called before anything leaves."""
        self._account.save()
        return {"epsilon": self._account.epsilon(self._keys.delta)}
