"""The costs of sparse attention: its columns, the pairs at equal cost, and the figures."""

import pytest

from tests.test_report.made_runs import samples, write_run
from tests.test_report.test_kept_bytes import MIB, legend, pairs, pictures

PREFILL, QUEST = "xattention:threshold={},question=hidden", "quest:tokens={},question=hidden"
EVICTION = "tova:keep={},question=hidden,adaptive=false"


def spending(scaling, score, density=1.0, read=1024, kept=8, seconds=2.0, choosing=0.25):
    fields = {
        "density": density,
        "entries_read": float(read),
        "kept_bytes": int(kept * MIB),
        "seconds": seconds,
    }
    fields |= {"prompt_tokens": 1024} | ({} if choosing is None else {"selection_seconds": choosing})
    return samples(scaling, [score - 1, score + 1, score - density, score + density], **fields)


NATIVE = spending("native", 90, choosing=0.0)
SWEEPS = [
    *spending(PREFILL.format(0.9), 80, 0.5, seconds=1.5),
    *spending(PREFILL.format(0.5), 60, 0.25, seconds=1.0),
    *spending(QUEST.format(256), 70, 0.99, 256, 8.5, 1.9, choosing=None),
    *spending(QUEST.format(64), 50, 0.98, 64, 8.5, 1.8, choosing=None),
]


def curves(picture):
    lines = (line for line in picture.figure.axes[0].lines if line.get_linestyle() not in ("None", ":"))
    return sorted(line.get_xydata().round(6).tolist() for line in lines if len(line.get_xdata()) > 1)


def test_the_cost_table_has_both_only_beside_sparse_attention(tables_of, tmp_path):
    rows = tables_of(write_run(tmp_path / "sparse", NATIVE + SWEEPS))["costs"]
    found = {row["method"]: (row["density"], row["s choosing"]) for row in rows}
    assert [found[each] for each in ("native", PREFILL.format(0.5), QUEST.format(64))] == [
        ("1.0", "0.0"),
        ("0.25", "0.25"),
        ("0.98", ""),
    ]
    dense = write_run(
        tmp_path / "dense", NATIVE + spending(EVICTION.format(0.5), 70, 0.8, 512, 4, choosing=0.0)
    )
    assert not {"density", "s choosing"} & tables_of(dense)["costs"][0].keys()
    assert list(pictures(dense)) == ["qasper-costs", "qasper-by-kept-bytes", "by-task", "differences-by-task"]


def test_a_method_is_drawn_against_what_it_saves(tmp_path):
    found = pictures(write_run(tmp_path, NATIVE + SWEEPS))
    density, read, seconds = (found[f"qasper-by-{name}"] for name in ("density", "entries-read", "seconds"))
    assert curves(density) == [[[0.25, 60], [0.5, 80]]]
    assert legend(density) == ["native", "xattention:question=hidden"]
    assert "Left out, as they save none of this: quest:question=hidden." in density.caption
    assert curves(read) == [[[64, 50], [256, 70]]]
    assert curves(seconds) == [[[1, 60], [1.5, 80]], [[1.8, 50], [1.9, 70]]]
    assert "qasper-by-kept-bytes" not in found


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ([(9, 1), (9, 2), (9, 3), (8, 1), (8, 2)], ["m:a=8,question=hidden", "m:a=9,question=hidden"]),
        ([(1, 4), (2, 5), (3, 6)], ["m:question=hidden"]),
    ],
    ids=["a grid", "both move together"],
)
def test_a_sweep_of_two_parameters(tmp_path, settings, names):
    rows = [row for a, b in settings for row in spending(f"m:a={a},b={b},question=hidden", 50, b / 10)]
    assert sorted(legend(pictures(write_run(tmp_path, NATIVE + rows))["qasper-by-density"])) == [
        *names,
        "native",
    ]


@pytest.mark.parametrize("native", [NATIVE, samples("native", [None] * 4)], ids=["ran", "did not fit"])
def test_a_pair_says_in_which_costs_it_is_unlike(tables_of, tmp_path, native):
    control, both, evicts = "block-top-k:question=hidden", f"a+{QUEST.format(32)}", EVICTION.format(0.25)
    rows = spending(control, 40, 0.51) + spending(both, 30, 0.25, 32, 8.5)
    rows += spending(evicts, 20, 0.99, 256, 2, choosing=0.0)
    found = pairs(tables_of(write_run(tmp_path, native + SWEEPS + rows))["equal-cost"])
    assert {pair: row["unlike in"] for pair, row in found.items()} == {
        (control, PREFILL.format(0.9)): "",
        (both, PREFILL.format(0.5)): "entries read",
        (evicts, QUEST.format(256)): "kept bytes",
    }
    assert float(found[control, PREFILL.format(0.9)]["density of the other"]) == pytest.approx(102)
