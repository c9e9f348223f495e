"""Stable-Baselines3: SAC learns to swing a pendulum up."""

from harness import Run
from stable_baselines3 import SAC

import tremula


def main() -> None:
    run = Run(steps=2000)
    agent = SAC("MlpPolicy", "Pendulum-v1", buffer_size=10_000, seed=0, device="cpu", verbose=1)
    if run.uses_recipe:
        agent.train = tremula.compile(agent.train)
    with run.training(agent.policy.parameters()):
        agent.learn(agent.learning_starts + run.steps)


if __name__ == "__main__":
    main()
