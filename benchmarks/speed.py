"""Every CPU speed goal, side by side with the plain loop. It needs CIFAR-10 and an idle machine.

python benchmarks/speed.py [agents] [leaderboard] [harness]
"""

from enum import StrEnum
from statistics import geometric_mean
from typing import Annotated

import agents
import leaderboard
import pandas as pd
import scaling
import typer


class Part(StrEnum):
    AGENTS = "agents"
    LEADERBOARD = "leaderboard"
    HARNESS = "harness"


def main(
    parts: Annotated[list[Part] | None, typer.Argument(help="By default, all.")] = None,
    agent: Annotated[list[str] | None, typer.Option(help="For the part `agents`.")] = None,
    stream: Annotated[list[str] | None, typer.Option(help="For the part `leaderboard`.")] = None,
) -> None:
    parts = parts or list(Part)
    if Part.AGENTS in parts:
        table = pd.DataFrame(
            {"case": label, **row}
            for label, case in agents.CASES.items()
            for row in agents.measure_case(case, agent or [*agents.AGENTS], "cpu")
        ).drop(columns=["plain error", "error change"])  # the hub models have other classes
        print(table.to_markdown(index=False, floatfmt=".3f"))
        mean, least = geometric_mean(table["ratio"]), table["ratio"].min()
        print(f"\nAgents: geometric mean {mean:.2f}x (goal 2), least {least:.2f}x (goal 1)\n")
    if Part.LEADERBOARD in parts:
        ours, rows = leaderboard.measure("cifar10", stream, "cpu")
        theirs = sum(row["plain seconds"] for row in rows)
        print(pd.DataFrame(rows).to_markdown(index=False, floatfmt=".4f"))
        print(
            f"\nLeaderboard: {ours:.0f} s against {theirs:.0f} s, {theirs / ours:.2f}x (goal 3)\n"
        )
    if Part.HARNESS in parts:
        for name, figure in (
            agents.call_in_fresh_process(scaling.overhead) | scaling.long_stream()
        ).items():
            print(f"Harness, {name}: {figure:,.1f}")


if __name__ == "__main__":
    typer.run(main)
