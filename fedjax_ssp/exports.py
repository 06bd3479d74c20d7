"""Every name that `import fedjax_ssp` gives. One that is released stays for good.

Type checkers and editors read this file. At run time, the table in `__init__.py` loads each name when it is first used.
"""

from fedjax_ssp.adapters.flower import FlowerTrainer
from fedjax_ssp.adapters.pytorch import TorchTrainer
from fedjax_ssp.analysis.api import describe
from fedjax_ssp.api import evaluate, train
from fedjax_ssp.config import Config, load_config
from fedjax_ssp.core.aggregation import aggregate
from fedjax_ssp.core.comparison import replace_if_better
from fedjax_ssp.core.interfaces import Aggregator, Channel
from fedjax_ssp.core.local import local_steps
from fedjax_ssp.core.method import Method, Transform, chain
from fedjax_ssp.data.sources.arrays import from_arrays
from fedjax_ssp.data.sources.frames import from_frame
from fedjax_ssp.data.sources.load import load_data
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.protocols.api import protocol
from fedjax_ssp.run.state import Result
from fedjax_ssp.schedule import events
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.schedule.public_clock import Clock
from fedjax_ssp.setup.methods import get_method
from fedjax_ssp.sites.api import join
from fedjax_ssp.storage.saved_model import load_model
from fedjax_ssp.studies.api import compare, figures, plan
from fedjax_ssp.trainers.protocol import Trainer
from fedjax_ssp.transforms.clipping import clip
from fedjax_ssp.transforms.compressors import eden, sparse, top_k
from fedjax_ssp.transforms.matrices import orthogonalise

__all__ = [
    "Aggregator",
    "Channel",
    "Clock",
    "Config",
    "FlowerTrainer",
    "InputError",
    "Method",
    "Pace",
    "Result",
    "RunError",
    "TorchTrainer",
    "TrainedModel",
    "Trainer",
    "Transform",
    "aggregate",
    "chain",
    "clip",
    "compare",
    "describe",
    "eden",
    "evaluate",
    "events",
    "figures",
    "from_arrays",
    "from_frame",
    "get_method",
    "join",
    "load_config",
    "load_data",
    "load_model",
    "local_steps",
    "orthogonalise",
    "plan",
    "protocol",
    "replace_if_better",
    "sparse",
    "top_k",
    "train",
]
