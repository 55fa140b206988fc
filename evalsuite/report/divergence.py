"""The divergence suite's figures beside its score: the 99th percentile and the top-1 agreement."""

from evalsuite.report.cells import score_cells
from evalsuite.report.metrics import is_divergence
from evalsuite.report.study import Study
from evalsuite.report.table import Cell, Number, Table


def divergence_table(study: Study) -> Table:
    rows: list[list[Cell]] = []
    for place in study.places(study.tasks):
        for entry, cell in score_cells(study, place).items():
            scores = study.scores[entry]
            if place in scores and is_divergence(result := scores[place].result):
                rows.append(
                    [
                        *(study.suite.length_name(place[1]), entry.label),
                        Number(result.details["compared_tokens"]),
                        cell,
                        Number(result.details["p99"], ".4f"),
                        Number(100 * result.details["top1_agreement"], ".1f", "%"),
                    ]
                )
    header = ["length", "method", "tokens", "mean KL", "99th percentile", "top-1 agreement"]
    note = f"KL({study.entries[0].protocol.get('divergence_from')} || method) in nats, over all the tokens."
    return Table("fidelity", "Fidelity to the baseline", header, rows, note, keys=2)
