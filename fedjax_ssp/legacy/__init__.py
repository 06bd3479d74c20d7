"""Everything that is only there for run folders of earlier releases. Formats 1 to 3 have been released.

An old folder is converted in memory as it is opened, and no file is changed:

- `encodings` converts the encoding in `run.json`, and gives it the `Rules` of its release;
- `checkpoints` converts a checkpoint;
- `site_summaries` converts `sites.json`.

An old model's weights fit only data that is read as its release read it. The other modules imitate that reading, for
tables, text and images. Each is chosen once, from the model's `Rules`.
"""
