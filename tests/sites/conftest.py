import pytest

pytest.importorskip("aiohttp", reason="needs the sites extra")
pytest.importorskip("cryptography", reason="needs the sites extra")


@pytest.fixture
def answers(monkeypatch):
    """All that the sites send, as (kind, bytes)."""
    from fedjax_ssp.sites.site.endpoint import SiteEndpoint

    seen, answer = [], SiteEndpoint.answer

    def noted(site, order):
        kind, body = answer(site, order)
        seen.append((kind, body[:]))
        return kind, body

    monkeypatch.setattr(SiteEndpoint, "answer", noted)
    return seen


@pytest.fixture
def exact_figures(monkeypatch):
    """The simulator scales and weighs by exact means and counts, so sites must too for the two models to be equal."""
    from fedjax_ssp.disclosure import site_file, tables
    from fedjax_ssp.disclosure.means import Mean

    monkeypatch.setattr(tables, "released_mean", lambda values, _: Mean(len(values), values.mean(), values.std()))
    monkeypatch.setattr(site_file, "rounding_step", lambda *_: 1)
