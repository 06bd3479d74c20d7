"""Lists the files of the package that mention each feature, outside its own. Comments and messages count."""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).parents[1] / "fedjax_ssp"


class Search(NamedTuple):
    words: str
    own: str  # in the paths of the files that are about it alone
    other_senses: str = "$^"  # in the paths of those that mean something else by the words


FEATURES = {
    "clipping": Search(r"clipping|clipped|method\.clip|\n    clip: ", "clipping", "privacy/"),
    "server momentum": Search(r"server_momentum", "momentum"),
    "averaging": Search(r"method\.average|moving.average|[.:]averaging", "averaging"),
    "compression": Search(r"compression|\beden", "compression|eden"),
    "faults": Search(r"\bfaults", "faults"),
    # `[privacy]` also has `smallest_cell` and `public`, which hold with or without noise.
    "differential privacy": Search(
        r"differential.?privacy|privacy\.(level|delta|noise|steps|clip)|\"privacy\"|epsilon|dp.sgd|noise[ds]|\.privacy\.safeguard",
        "privacy/|data/declared",
        "^models/|^methods/",
    ),
    "secure sums": Search(
        r"secure|helper|masker|masking|_masked\(",
        "secure_aggregation|masking/|helper|features/privacy/",
        "^models/|^data/",
    ),
    "kept state": Search(r"keep_state|keeps_optimizer", "lasting_state"),
    "personal weights": Search(r"personal", "lasting_state"),
}


def mentions(feature: Search, package: Path = PACKAGE) -> list[str]:
    texts = {path.relative_to(package).as_posix(): path.read_text("utf-8") for path in package.rglob("*.py")}
    others = (name for name in sorted(texts) if not re.search(f"{feature.own}|{feature.other_senses}", name))
    return [name for name in others if re.search(feature.words, texts[name], re.IGNORECASE)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", nargs="?", type=Path, default=PACKAGE, help="that of another commit")
    folder = parser.parse_args().package
    for title, search in FEATURES.items():
        print(f"{title}: {len(found := mentions(search, folder))}\n  {' '.join(found)}")
