"""A config prints as the keys that differ from their defaults."""

import fedjax_ssp as fs


def test_a_config_prints_as_the_call_that_makes_it():
    config = fs.Config(seed=2, method={"name": "ssp", "threshold": 2}, stop={"time": 60})
    assert repr(config) == str(config) == "Config(seed=2, method={'name': 'ssp'}, stop={'time': 60.0})"
    assert repr(fs.Config()) == "Config()"


def test_long_values_are_cut_short_and_each_section_gets_a_line():
    names = [f"column_{number}" for number in range(5000)]
    config = fs.Config(data={"features": names}, privacy={"public": dict.fromkeys(names, names[:9])})
    first, data, privacy, last = repr(config).splitlines()
    assert (first, last) == ("Config(", ")")
    assert data.startswith("    data={'features': ['column_0', ") and privacy.startswith("    privacy={'public': {")
    assert len(repr(config)) < 600
