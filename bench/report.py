"""Results as JSON, as Markdown and as plots."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import plot
from model import PEERS, Case, Result, Row, Setup, format_ratio, format_time, rows, speed_up
from suites import SUITES
from targets import targets


@dataclass
class Report:
    """The machine and the versions, and what was measured with them."""

    about: dict[str, str]
    results: list[Result] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Report":
        """Reads what `write` saved."""
        saved = json.loads(path.read_text(encoding="utf-8"))
        results = [
            Result(**{**result, "setup": Setup(**result["setup"]), "case": Case(**result["case"])})
            for result in saved["results"]
        ]
        return cls(saved["about"], results)

    def write(self, folder: Path) -> None:
        """Writes results.json, results.md and the plots."""
        results = ",\n".join(json.dumps(asdict(result)) for result in self.results)
        files = {
            "results.json": f'{{"about": {json.dumps(self.about)}, "results": [\n{results}\n]}}\n',
            "results.md": self.markdown(),
        }
        for name, suite in SUITES.items():
            if table := rows(self.results, name):
                files[f"{name}.svg"] = plot.bars(suite.title, table)
                if name == "headline":
                    files["headline-times.svg"] = plot.curves(suite.title, table)
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")

    def markdown(self) -> str:
        """A table for each suite, and one of the targets."""
        lines = ["# Results", "", *(f"- {key}: {value}" for key, value in self.about.items())]
        lines += [
            "",
            "Each cell is the median time of a call. A ratio is speed beside the best peer.",
        ]
        for name, suite in SUITES.items():
            if table := rows(self.results, name):
                body = [
                    [str(setup), str(case), *(_cell(row, contender) for contender in row)]
                    for (setup, case), row in table.items()
                ]
                lines += _table(suite.title, ["Rack", "Case", *next(iter(table.values()))], body)
        body = [
            [
                str(result.setup),
                str(result.case),
                target.contender,
                target.against,
                f"{target.wanted:g}x",
                format_ratio(target.measured),
                target.verdict,
            ]
            for result, target in targets(self.results)
        ]
        if body:
            head = ["Rack", "Case", "aggswitch", "Beside", "Target", "Measured", "Verdict"]
            lines += _table("Targets", head, body)
        return "\n".join([*lines, ""])


def _cell(row: Row, contender: str) -> str:
    result = row[contender]
    if result.time is None:
        return "failed"
    note = result.algorithm if contender in PEERS else format_ratio(speed_up(row, contender))
    return format_time(result.time) + (f" ({note})" if note.strip("-") else "")


def _table(title: str, head: list[str], body: list[list[str]]) -> list[str]:
    cells = [head, ["---"] * len(head), *body]
    return ["", f"## {title}", "", *(f"| {' | '.join(row)} |" for row in cells)]
