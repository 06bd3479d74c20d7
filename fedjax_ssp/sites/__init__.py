"""Studies among parties that do not trust each other: what `serve`, `join` and `helper` do.

- `coordinator/` runs a study and holds no data. `site/` decides on it and answers. `messages.py` is what they say.
- A protocol's two sides are `coordinator/protocol_session.py` and `site/protocols.py`.
- `differential_privacy/` is a site's privacy account, and what the coordinator knows of it.
- `secure_aggregation/` is the masks, the helper, and the coordinator's sum.

The rules for what may leave a site are in `disclosure/`. `site/endpoint.py` passes every answer through them.
"""

import fedjax_ssp.net.trust  # noqa: F401  # says how to install the extra, if it is missing
