"""An agent on a stream of `starter`, with the checkpoints that ship."""

import numpy as np

from shiftbench.envs import StreamEnv
from shiftbench.harness.loop import play
from shiftbench.papers.experiment import Experiment, Lab, Measures


class Drifting(Experiment):
    stream: str

    def data(self, lab: Lab) -> str:
        env = StreamEnv(self.stream, data=lab.root)
        return env.benchmark.data_fingerprint(env.plan)

    def run(self, lab: Lab, seed: int) -> Measures:
        env = StreamEnv(self.stream, data=lab.root)
        agent = lab.deploy(self.spec(), env.source_model(), env.source_data(), seed)
        answers, rows = play(env, agent, seed), env.plan.scored
        measures: Measures = {"accuracy": float(np.mean(answers.prediction == rows["target"]))}
        if answers.probes:
            seen = next(iter(answers.probes.values()))[:, 0].astype(int)
            measures |= {
                "seen": seen.tolist(),
                "severity": rows["severity"][seen - 1].astype(float).round(2).tolist(),
                "domain": [env.plan.domains[index].name for index in rows["domain"][seen - 1]],
                "probes": {k: v[:, 1].round(4).tolist() for k, v in answers.probes.items()},
            }
        return measures
