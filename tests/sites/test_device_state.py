"""What a site keeps between jobs stays on its own disk, and outlasts its process."""

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.net import wire
from tests.helpers import LASTING, assert_close, code_blocks, write
from tests.sites.federation import KEYS, SOON, TABLES, Federation


@pytest.mark.slow
@pytest.mark.usefixtures("exact_figures")
def test_the_manuals_transform_and_personal_weights_are_served_and_continued_as_simulated(
    tmp_path, answers, monkeypatch
):
    write(tmp_path / "smoothing.py", code_blocks("docs/how-to/new-method.md")[2][1])
    monkeypatch.syspath_prepend(tmp_path)
    federation, name = Federation(tmp_path, "north", "south"), "smoothing:smoothed_fedavg"
    keys = LASTING | {"method.name": name}
    for updates in (6, 14):
        sites = {site: federation.join(site, allowed=[name]) for site in ("north", "south")}
        result = federation.serve(keys | {"stop.updates": updates}).result(SOON)
        scores = {site: joining.result(SOON) for site, joining in sites.items()}

    source = {"data.source": str(tmp_path / "tables"), "stop.updates": 14}
    simulated = fs.train(config=fs.load_config(None, KEYS | keys | source))
    assert result.summary["loss"] == pytest.approx(simulated.summary["loss"], rel=1e-4)
    assert result.summary["train_loss"] > 0 and not result.params["Dense_0"]["bias"].any()
    for site, row in zip(sites, simulated.by_device, strict=True):
        own = fs.load_model(tmp_path / site)
        assert_close(own.params, simulated.model.for_device(site).params, 1e-4)
        assert scores[site]["loss"] == pytest.approx(row["loss"], rel=1e-4) and len(own.predict(TABLES[site]))
    uploads = [wire.decode(answer)["answer"]["upload"] for kind, answer in answers if kind == "work"]
    kernel = result.params["Dense_0"]["kernel"]
    assert {tuple(map(np.shape, upload.values())) for upload in uploads} == {(kernel.shape, (5,))}
    with pytest.raises(fs.InputError, match="never left the devices"):
        fs.load_model(federation.out, device="north")
