"""Teaches a policy to balance Gymnasium's CartPole, by PPO. It needs `pip install gymnasium`."""

import argparse
import collections
import statistics
import time

import gymnasium
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import tremula

CARTS, STEPS, EPOCHS, MINIBATCH = 8, 64, 10, 128
DISCOUNT, TRACE_DECAY, CLIP = 0.98, 0.9, 0.2


def network(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.policy, self.value = network(2), network(1)
        self.optimizer = torch.optim.Adam(self.parameters(), 2e-3)

    @tremula.compile
    @torch.no_grad()
    def act(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        choices = Categorical(logits=self.policy(seen))
        action = choices.sample()
        return action, choices.log_prob(action)

    @tremula.compile
    def update(
        self, seen: Tensor, action: Tensor, old: Tensor, advantage: Tensor, goal: Tensor
    ) -> None:
        ratio = (Categorical(logits=self.policy(seen)).log_prob(action) - old).exp()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
        self.optimizer.zero_grad()
        (0.5 * (self.value(seen)[:, 0] - goal).square().mean() - gain).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        self.optimizer.step()

    @torch.no_grad()
    def judge(self, seen: Tensor, fell: Tensor, ended: Tensor) -> tuple[Tensor, Tensor]:
        """Advantages and value goals. `seen` has one step more than the others."""
        values = self.value(seen)[..., 0]
        advantages = 1 + DISCOUNT * values[1:] * ~fell - values[:-1]  # each step earns 1
        for step in reversed(range(STEPS - 1)):
            advantages[step] += DISCOUNT * TRACE_DECAY * advantages[step + 1] * ~ended[step]
        return advantages, advantages + values[:-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=120, help=f"of {CARTS * STEPS} steps each")
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    carts = gymnasium.make_vec(
        "CartPole-v1", CARTS, "sync", vector_kwargs={"autoreset_mode": "SameStep"}
    )
    agent, start = Agent(), time.perf_counter()
    schedule = torch.optim.lr_scheduler.LinearLR(agent.optimizer, 1, 0, rounds)
    seen, lengths = torch.tensor(carts.reset(seed=0)[0]), torch.zeros(CARTS)
    episodes: collections.deque[float] = collections.deque([0.0], maxlen=16)
    for number in range(1, rounds + 1):
        steps = []
        for _ in range(STEPS):
            action, log_chance = agent.act(seen)
            following, _, fell, timed_out, _ = carts.step(action.numpy())
            ended = torch.tensor(fell | timed_out)
            steps.append((seen, action, log_chance, torch.tensor(fell), ended))
            episodes.extend((lengths + 1)[ended].tolist())
            seen, lengths = torch.tensor(following), (lengths + 1) * ~ended
        states, actions, log_chances, falls, ends = map(torch.stack, zip(*steps))
        judged = agent.judge(torch.cat([states, seen[None]]), falls, ends)
        samples = [x.flatten(0, 1) for x in (states, actions, log_chances, *judged)]
        for _ in range(EPOCHS):
            for chosen in torch.randperm(CARTS * STEPS).split(MINIBATCH):
                agent.update(*(x[chosen] for x in samples))
        schedule.step()
        if number % 20 == 0 or number == rounds:
            mean, seconds = statistics.mean(episodes), time.perf_counter() - start
            print(
                f"Round {number}: the pole stays up for {mean:.0f} of 500 steps ({seconds:.1f} s)"
            )
    print(tremula.inspect(agent.update))


if __name__ == "__main__":
    main()
