import math
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from fedjax_ssp import InputError
from fedjax_ssp.cli import main
from fedjax_ssp.fleet.tables import read_availability, read_fleet
from tests.helpers import write

CLEAN = "device,step_seconds,upload_mbps\n007,0.5,1.5\nZürich,2.25,\nNA,1,30\n"
NAMES = ["007", "NA", "Zürich"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        "Our phones, in March\n\n" + CLEAN,
        CLEAN.replace("device,step_seconds,upload_mbps", " Device ,Step Seconds,UPLOAD-MBPS"),
        CLEAN.replace("ü", "u\N{COMBINING DIAERESIS}"),
        'note,upload_mbps,device,step_seconds\n"a, b",30,NA,1\n,,Zürich,"2,25"\n,1.5,007,5e-1',
    ],
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(text, tmp_path):
    write(tmp_path / "fleet.csv", text)
    fleet, names = read_fleet(tmp_path / "fleet.csv", NAMES)
    assert names == NAMES
    assert (fleet.step_seconds.tolist(), fleet.upload_mbps.tolist()) == ([0.5, 1, 2.25], [1.5, 30, math.inf])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "007,1,1\n", "line 5: device '007' is already on line 2"),
        (CLEAN + "Total,3.75,31.5\n", "line 5: 'Total' looks like a row of totals"),
        (CLEAN.replace("2.25", "-2"), "line 3: step_seconds must be above 0"),
        (CLEAN.replace("2.25", "slow"), "line 3: step_seconds must be a finite number"),
        (CLEAN.replace("30", '"1,250"'), "line 4: .*thousands"),
        (CLEAN.replace("007", "7"), "no row for the data's device '007'"),
        (CLEAN + "spare,1,1\n", "line 5: device 'spare' has no examples"),
        (CLEAN.replace("upload_mbps", "upload"), "Did you mean upload_mbps"),
        (CLEAN.replace("step_seconds", "steps"), "no column step_seconds"),
        (CLEAN.replace("1,30", "1,30,5"), "line 4: more cells"),
        (CLEAN[:-6], "line 4: step_seconds .* empty"),
        ("", "empty"),
        (CLEAN.replace("2.25", "1e-12"), "line 3: step_seconds must be at least 1e-7"),
        ('device,step_seconds,notes\n007,1,"old\nZürich,2,ok\nNA,3,5" screen\n', "line 2: a quote opens"),
    ],
)
def test_a_bad_table_is_refused_by_file_and_line(text, message, tmp_path):
    write(tmp_path / "fleet.csv", text)
    with pytest.raises(InputError, match=f"fleet.csv.*{message}"):
        read_fleet(tmp_path / "fleet.csv", NAMES)


def test_an_unknown_column_is_named_with_the_link_that_it_may_mean(tmp_path, caplog):
    read_fleet(Path(write(tmp_path / "fleet.csv", "device,step_seconds,up_mbps,ping\na,1,2,3\n")), None)
    assert "up_mbps is not used. If it describes the link, name it upload_mbps." in caplog.text
    assert "ping is not used. If it describes the link, name it latency_seconds." in caplog.text


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "fleet.csv").write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(InputError, match="line 3: not UTF-8"):
        read_fleet(tmp_path / "fleet.csv", None)


def test_intervals_that_touch_are_one(tmp_path):
    write(tmp_path / "online.csv", "device,online_from,online_until\nNA,7,\nNA,2,3\nNA,0,2\n007,1,1\n")
    assert read_availability(tmp_path / "online.csv", NAMES) == {1: [0, 3 * 10**9, 7 * 10**9], 0: []}


@pytest.mark.parametrize(("row", "message"), [("7,0,1", "not in the fleet"), ("NA,5,1", "not be before")])
def test_bad_intervals_are_refused(row, message, tmp_path):
    write(tmp_path / "online.csv", f"device,online_from,online_until\n{row}\n")
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_availability(tmp_path / "online.csv", NAMES)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_fedscale_tables_become_ours(protocol, tmp_path):
    capacity = {3: {"computation": np.float64(50), "communication": np.int64(1000)}}
    trace = {7: {}, 8: {"active": np.array([0, 30000.0]), "inactive": [100, 40000], "finish_time": 60000}}  # 3 mod 2
    for name, table in (("capacity", capacity), ("trace", trace)):
        (tmp_path / name).write_bytes(pickle.dumps(table, protocol))
    files = [str(tmp_path / "capacity"), str(tmp_path / "trace")]
    assert main(["fedscale", *files, "--out", str(tmp_path), "--batch-size", "20", "--days", "1"]) == 0
    fleet, names = read_fleet(tmp_path / "devices.csv", None)
    assert (names, fleet.step_seconds[0], fleet.upload_mbps[0]) == (["3"], 3, pytest.approx(1.024))
    seconds = [time / 1e9 for time in read_availability(tmp_path / "online.csv", names)[0]]
    assert seconds == [0, 100, 30000, 40000, 60000, 60100]


def test_a_pickle_that_holds_code_is_refused(tmp_path, capsys):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "capacity").write_bytes(pickle.dumps({1: MakesFolder()}))
    assert main(["fedscale", str(tmp_path / "capacity"), "--out", str(tmp_path / "out")]) == 2
    assert "mkdir" in capsys.readouterr().err and not (tmp_path / "made").exists()
