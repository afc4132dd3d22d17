"""The lines that docs/metrics.md gives for loggers, so that jobs run those very lines."""

from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/metrics.md"


def line_for(logger):
    lines = PAGE.read_text().splitlines()
    [at] = [at for at, line in enumerate(lines) if line.startswith(f"# {logger},")]
    return lines[at + 1]
