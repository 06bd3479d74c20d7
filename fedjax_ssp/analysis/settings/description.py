"""The config of `describe`."""

from fedjax_ssp.analysis.settings.common import accepted_by, family_named, refuse_analysis
from fedjax_ssp.config import Config, flatten, given_keys, load_config
from fedjax_ssp.disclosure.studies import DESCRIBE
from fedjax_ssp.errors import InputError
from fedjax_ssp.setup.idle_data_keys import because
from fedjax_ssp.setup.refusals import changed_among, refuse


def for_description(config: Config) -> Config:
    """Return a config without the keys of models and training, so that a site approves no more than is read."""
    refuse_analysis(config, DESCRIBE.name)
    accepted = accepted_by(DESCRIBE.name)
    keys = {key: value for key, value in given_keys(config).items() if key in accepted}
    if config.data.task == "next_token":
        raise InputError("data.task: describe is for the columns of a table, and not for texts")
    for_texts_and_images = [key for key in flatten(config) if key.startswith("data.") and key not in accepted]
    refuse(changed_among(config, because("describe is for the columns of a table", *for_texts_and_images)))
    if config.model.family and family_named(config.model.family).task == "regression":
        keys.setdefault("data.task", "regression")  # a few whole numbers are then counts, and have a mean
    return load_config(None, keys | {"data.test": None, "data.bins": 0})
