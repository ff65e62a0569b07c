import json

import pytest

from flashpool import functional
from flashpool.bench import cases
from flashpool.cli import main


def doubled(case, input):
    return lambda x: 2 * case.bound(functional)(x)


def test_bench_checks_times_and_reports(tmp_path, capsys):
    path = tmp_path / "times.json"
    peers = "--peer", "test_cli:doubled"
    main(["bench", "--device", "cpu", "--cases", "fpn-*", "comfy*129", "--json", str(path), *peers])
    first, _, huge = json.loads(path.read_text())["records"]
    assert first["training"].keys() == {"flashpool", "torch", "floor"}  # not the peer that is wrong
    assert "torch" not in huge["forward"]
    assert "downsample" in capsys.readouterr().out


def test_bench_times_indices_and_unpooling_with_repeated_indices(tmp_path):
    case = {"family": "", "shape": [1, 2, 9, 9], "layout": "contiguous", "backward": True}
    case["args"] = {"kernel_size": 3, "stride": 2}
    workloads = tmp_path / "workloads.json"
    workloads.write_text(
        json.dumps([case | {"name": op, "op": op} for op in ("max_pool", "max_unpool")])
    )
    for count, options in ((2, []), (1, ["--indices"])):
        path = tmp_path / f"{count}.json"
        main(
            [
                "bench",
                "--device",
                "cpu",
                "--workloads",
                str(workloads),
                "--json",
                str(path),
                *options,
            ]
        )
        assert len(json.loads(path.read_text())["records"]) == count


def test_bench_refuses_to_time_a_wrong_result(monkeypatch):
    right = functional.max_pool2d
    monkeypatch.setattr(
        functional, "max_pool2d", lambda *args, **kwargs: right(*args, **kwargs) + 1
    )
    with pytest.raises(ArithmeticError, match="fpn-p6"):
        main(["bench", "--device", "cpu", "--cases", "fpn-p6"])


@pytest.mark.parametrize(
    "options",
    [
        ("--cases", "nothing"),
        ("--peer", "no.such:peer"),
        ("--json", __file__),
        ("--workloads", __file__),
    ],
)
def test_bad_options_are_named(options, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *options])
    assert " ".join(options) in capsys.readouterr().err


def test_perturbed_cases_are_valid_and_stay_global():
    import random

    for case in cases.load():
        changed = case.perturbed(random.Random(1))
        assert min(changed.output_shape) >= 1
        assert case.family != "global" or set(changed.output_shape[2:]) == {1}
