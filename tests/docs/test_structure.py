"""A feature stays in its own files."""

import pytest

from scripts.count_mentions import FEATURES, mentions


@pytest.mark.parametrize("feature", FEATURES)
def test_few_other_files_mention_a_feature(feature):
    found = mentions(FEATURES[feature])
    assert "config/schema.py" in found and len(found) <= 7, found
