"""The table of what each method spent."""

from evalsuite.cache_costs import DENSITY_NOTE
from evalsuite.report.cells import (
    length_cell,
    number_cell,
    percent_cell,
    task_cell,
)
from evalsuite.report.costs import NOMINAL_NOTE, costs, finished_at
from evalsuite.report.spending import Measure
from evalsuite.report.study import Study
from evalsuite.report.table import Cell, Number, Table, score_cell
from evalsuite.results import shares

_KEPT_NOTE = (
    "Kept is the mean size of the entries that a cache holds at a sample's last token, and its share of the "
    "baseline's is over the samples that both finished. Entries read are that token's, for each layer and KV "
    "head. The peak is the largest of any sample in whole pages, and allocated is the same after compression."
)
_CHOOSING_NOTE = (
    "The time of choosing keys is a part of the sample's. It is blank where a GPU chose them while decoding."
)
_SHARES = {"past_window_share": "past window", "cut_share": "cut", "output_cap_share": "hit output cap"}


def cost_table(study: Study) -> Table:
    entries = [entry for entry in study.entries if not entry.imported]
    places = [(entry, (task, study.longest(entry, task))) for task in study.headlines for entry in entries]
    finished = [finished_at(entry, place) for entry, place in places]
    spent = list(map(costs, finished))
    compressed = any(each.allocated_mib != each.peak_mib for each in spent)
    nominal, selects = any(each.nominal for each in spent), any(entry.selects for entry in entries)
    rows: list[list[Cell]] = []
    for (entry, place), records, cost in zip(places, finished, spent, strict=True):
        found = shares(records) if records else {}
        kept, baseline = cost.kept_mib is not None, study.baseline(entry)
        rows.append(
            [
                *(task_cell(study, place[0]), entry.label, length_cell(study, place)),
                score_cell(study.scores[entry].get(place)),
                number_cell(cost.seconds, ",.3f"),
                number_cell(cost.selection_seconds, ",.3f") if selects else "",
                number_cell(cost.density, ".3f") if selects else "",
                number_cell(cost.kept_mib, ",.2f"),
                percent_cell(study.spending.share(Measure.KEPT, entry, baseline, place)) if kept else "",
                ("nominal" if cost.nominal else "real") if kept and nominal else "",
                number_cell(cost.allocated_mib, ",.1f") if compressed else "",
                number_cell(cost.peak_mib, ",.1f"),
                number_cell(cost.entries_read, ",.0f"),
                *(Number(100 * found[share], unit="%") if share in found else "" for share in _SHARES),
                ", ".join(sorted({record.backend.split()[0] for record in records if record.backend})),
            ]
        )
    memory = ["kept MiB", "of baseline", "kept bytes", "allocated MiB", "peak cache MiB", "entries read"]
    work = ["s/sample", "s choosing", "density"]
    header = ["task", "method", "length", "score", *work, *memory, *_SHARES.values(), "backend"]
    notes = ["Times compare only between runs on the same machine."] + [
        _CHOOSING_NOTE,
        DENSITY_NOTE,
    ] * selects
    notes += [_KEPT_NOTE] * any(each.kept_mib is not None for each in spent) + [NOMINAL_NOTE] * nominal
    return Table("costs", "Quality against time and memory", header, rows, " ".join(notes), keys=3)
