"""An agent that learns gymnasium's CartPole, acting and learning through its artifact: python examples/cartpole.py

`export` needs torch. `train` needs only the artifact, NumPy and ONNX Runtime.
"""

import argparse
import tempfile

import gymnasium
import numpy as np

import trainexport

DISCOUNT, EPISODES_FOR_EACH_UPDATE, PASSES, SOLVED = 0.98, 8, 10, 475


def export(folder: str) -> None:
    import torch
    from torch import nn
    from torch.distributions import Categorical

    torch.manual_seed(0)
    policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
    value = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1), nn.Flatten(0))
    optimizer = torch.optim.Adam([*policy.parameters(), *value.parameters()], 1e-2)

    def learn(seen: torch.Tensor, action: torch.Tensor, before: torch.Tensor, returned: torch.Tensor) -> torch.Tensor:
        """Proximal policy optimisation. It makes no update once the policy has moved far from the one that acted."""
        choice, error = Categorical(logits=policy(seen)), returned * (1 - DISCOUNT) - value(seen)
        advantage = ((error - error.mean()) / (error.std() + 1e-8)).detach()
        ratio = (choice.log_prob(action) - before).exp()
        loss = error.square().mean() - torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        if (ratio - 1 - ratio.log()).mean().item() < 0.02:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss

    @torch.no_grad()
    def act(seen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        choice = Categorical(logits=policy(seen))
        action = choice.sample()
        return action, choice.log_prob(action)

    trainexport.build_step(
        learn,
        folder,
        args=(torch.randn(8, 4), torch.randint(2, (8,)), torch.full((8,), -0.7), torch.rand(8)),
        state={"policy": policy, "value": value, "optimizer": optimizer},
        methods={"act": trainexport.Method(act, args=(torch.randn(1, 4),))},
        onnx=True,
    )


def play(trainer: trainexport.Trainer, world: gymnasium.Env) -> list[tuple]:
    """One episode: for each move, what was seen, the action, its log-probability and the discounted return."""
    moves, (seen, _), fell, timed_out = [], world.reset(), False, False
    while not (fell or timed_out):
        (action,), (likelihood,) = trainer.call("act", seen[None])
        moves.append((seen, action, likelihood))
        seen, _, fell, timed_out, _ = world.step(int(action))
    left = np.arange(len(moves), 0, -1) if fell else np.full(len(moves), np.inf)
    returns = ((1 - DISCOUNT**left) / (1 - DISCOUNT)).astype(np.float32)
    return [(*move, returned) for move, returned in zip(moves, returns, strict=True)]


def train(folder: str, rounds: int) -> None:
    trainer, world = trainexport.load(folder, backend="onnx"), gymnasium.make("CartPole-v1")
    world.reset(seed=0)
    for number in range(1, rounds + 1):
        moves = [move for _ in range(EPISODES_FOR_EACH_UPDATE) for move in play(trainer, world)]
        length = len(moves) / EPISODES_FOR_EACH_UPDATE
        print(f"round {number}: the pole stays up for {length:.0f} moves")
        if length >= SOLVED:
            print("Solved.")
            return
        for _ in range(PASSES):
            trainer.step(*map(np.stack, zip(*moves, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    with tempfile.TemporaryDirectory() as scratch:
        export(scratch)
        train(scratch, parser.parse_args().rounds)
