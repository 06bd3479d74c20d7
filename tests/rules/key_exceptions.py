"""The keys that a command accepts although they have no effect on its result, each with the reason.

docs/reference/idle-keys.md lists the same patterns for users.
"""

_COMPARE = {"compare.*": "They are for compare."}
_COMPUTING = {
    """runtime.address runtime.timeout runtime.module_folder runtime.executor runtime.accelerators_per_device
    runtime.block_width runtime.memory_mb
    runtime.data_memory_mb""": "They say where and how work is computed, and not what is computed."
}
_REHEARSAL = {
    "runtime.min_sites privacy.smallest_cell privacy.public": "They govern real sites, whose refusals are foretold."
}
_STAND_INS = {
    "data.source data.devices data.partition data.alpha data.labels_per_device fleet.*": (
        "They stand in for the sites in a rehearsal. Real sites bring their own data and speeds."
    )
}
_TRAIN = _COMPARE | _COMPUTING | _REHEARSAL
_NEWTON = {
    **_COMPARE,
    **_COMPUTING,
    "runtime.min_sites privacy.public": "They govern real sites.",
    "fleet.* stop.time stop.updates stop.patience eval.every checkpoint.every": (
        "They time a training run. An exact fit has no clock, and always goes on until it has converged."
    ),
    "data.by": "It is for describe and evaluate.",
    "privacy.secure_sum": "It masks what real sites send. The sums are the same.",
}
_DESCRIBE = {
    """seed model.* local.* method.* compression.* faults.* fleet.* stop.* eval.* checkpoint.* compare.* runtime.engine
    runtime.min_sites data.class_weights data.standardise data.bins privacy.delta privacy.clip privacy.loss_clip
    privacy.secure_*""": "They are for the model that is fitted next. Table 1 describes the columns as they are.",
    "data.test data.test_where data.*_share data.devices data.partition data.alpha data.labels_per_device": (
        "They split the rows for that model. Table 1 covers every row of data.source."
    ),
    "data.positive": "It tells that model which labels are the event. Table 1 shows each label as it is written.",
    "privacy.public": "It lists the categories that real sites may disclose.",
    **_COMPUTING,
}

EXCEPTIONS = {
    "train": _TRAIN | {"method.options": "It is for a method of your own. A built-in one has no options to obey."},
    "newton": _NEWTON,
    "describe": _DESCRIBE,
    "evaluate": _REHEARSAL | {"runtime.timeout": "It is for real sites."},
    "serve": _STAND_INS | {"runtime.address runtime.engine": "serve is the engine."},
    "compare": {"seed method.name": "They are for train. A comparison reports its own --seeds and --methods."},
}

# These match a pattern above, but the command obeys them.
OBEYED_DESPITE_A_PATTERN = {"describe": ["model.family"]}

# These are obeyed, but act only on some data. A run that lists one as obeyed has such data.
ONLY_ON_SOME_DATA = {
    "data.accept_differences": "It lifts a refusal, if a site differs widely in that column.",
    "data.derive": "It adds a column, which data.features or another key must not leave out.",
    "data.columns": "It names the columns of the files that have no header.",
}
# Their effect takes too long to show here.
OBEYED_IN_OTHER_TESTS = {
    "model.trainer": "tests/trainers/",
    "data.input_feature": "tests/data/sources/test_tfds.py, which needs TensorFlow",
}
