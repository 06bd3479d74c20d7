"""The behaviour that a model keeps from the release with which its run began."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    """A new run has the defaults. `legacy/encodings.py` gives an older run the rules of its release.

    A rule belongs here only if it changes numbers: the old weights mean something only under the old rule. A new check
    needs no rule, and asks `is_current`. The fields' names and their order are stored in `run.json` and hashed.
    """

    # Each of these chooses a reader in `legacy/`.
    reads_literally: bool = False  # a table's cells as typed, with no people or strata found from their values
    obeys_declarations: bool = True  # value labels keep their codes, and a declared order of levels counts
    follows_transformers: bool = True  # tokens, chats and rotary positions are those of Hugging Face Transformers

    corrects_for_class_weights: bool = True  # in the reported probabilities
    freezes_statistics: bool = True  # of a BatchNorm layer whose parameters are frozen
    reads_whole_hub_model: bool = True  # an untied head too, with the config and the tokenizer in its digest
    freezes_lora_inputs: bool = True  # the random factor of each adapter
    upload_rotations: int = 2  # of EDEN compression
    noises_simulated_counts: bool = True  # a simulation under DP-SGD noises each device's size, as a site does
    narrows_integer_range: bool = True  # of secure aggregation, to the clip under device-level privacy
    obeys_zero_weight_decay: bool = True  # in place of the default of an optimiser such as AdamW

    @property
    def is_current(self) -> bool:
        """Whether the run began with this release. An older run is spared the checks that were added since."""
        return self == Rules()
