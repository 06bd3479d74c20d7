"""With personal weights, each test example needs a device. This assigns one to those that have none."""

import numpy as np

from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.federated import FederatedData

_STREAM = 4


def dealt_out(examples: Examples, data: FederatedData, seed: int) -> np.ndarray:
    """Return each test example's device.

    An example without one gets the device of a random training example of its class. So each device is tested on its
    own mix of classes.
    """
    rng, devices = np.random.default_rng([seed, _STREAM]), np.arange(len(data.sizes))
    owners = np.full(len(examples.y), -1) if examples.device is None else examples.device.copy()
    if not len(lacking := np.flatnonzero(owners < 0)):
        return owners
    training = np.repeat(devices, data.sizes)
    owners[lacking] = rng.choice(training, len(lacking))
    if data.encoding.classes and examples.y.ndim == 1:
        labels = data.labels_of(devices)
        for label in np.intersect1d(labels, examples.y[lacking]):
            rows = lacking[examples.y[lacking] == label]
            owners[rows] = rng.choice(training[labels == label], len(rows))
    return owners
