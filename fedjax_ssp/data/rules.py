"""The rules that a model keeps for life, since its weights mean something only under them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    """A new run has the defaults. `storage/migrations.py` gives an older one those with which it began."""

    reads_literally: bool = False  # cells by `literal_cells.py`, with no people, strata or refusals found from values
    # A table's value labels keep their codes, declared orders count, and the refusals that came with them apply.
    obeys_declarations: bool = True
    corrects_for_class_weights: bool = True
    freezes_statistics: bool = True  # of a frozen BatchNorm
    refuses_sown_losses: bool = True
    reads_whole_hub_model: bool = True  # an untied head too, with the config and the tokenizer in its digest
    freezes_lora_inputs: bool = True  # the random factor of each adapter
    upload_rotations: int = 2
    noises_simulated_counts: bool = True
    narrows_integer_range: bool = True
    fails_on_a_moderate_rise: bool = True  # of its loss. Otherwise only a rise beyond any overfitting is divergence.
    obeys_zero_weight_decay: bool = True  # in place of the default of an optimiser such as AdamW
    checks_image_folders: bool = True  # finds people in the names of files, and refuses masks, pages and dark folders
    refuses_complex_weights: bool = True
    follows_transformers: bool = True  # in tokens, chats and rotary positions
