"""Stable-Baselines3, whose updates come between rollouts."""

import inspect
import math

from stable_baselines3 import DQN, PPO, SAC

import layerscope


def variable_of_train(name):
    """A loss as the algorithm's running `train` method holds it. Its log has only some of them."""
    frame = inspect.currentframe()
    while frame.f_code.co_name != "train":
        frame = frame.f_back
    return frame.f_locals[name].item()


def learn(trial, agent, timesteps, after_update=None):
    def keep_loss(optimizer):
        trial.losses.append(variable_of_train("loss"))

    if trial.watched:
        layerscope.watch(agent.policy)
    with trial.training(agent.policy.parameters, after_update or keep_loss):
        agent.learn(timesteps)


def ppo(trial):
    """Five rollouts, each with 20 updates. They call `evaluate_actions`, and not the policy."""
    learn(trial, PPO("MlpPolicy", "CartPole-v1", n_steps=128, seed=0, device="cpu"), 640)


def dqn(trial):
    """The policy holds a target network too, which gets no gradients."""
    learn(trial, DQN("MlpPolicy", "CartPole-v1", buffer_size=1000, seed=0, device="cpu"), 500)


def sac(trial):
    """A step updates the critic and then the actor, whose loss also reaches the critic.

    A third optimizer, with a third loss, tunes the entropy's weight, which is not in the policy.
    """
    agent = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        buffer_size=1000,
        policy_kwargs={"net_arch": [64, 64]},
        seed=0,
        device="cpu",
    )
    of_critic, of_actor = trial.losses_by_optimizer = [], []

    def keep_loss(optimizer):
        if optimizer is agent.critic.optimizer:
            of_critic.append(variable_of_train("critic_loss"))
        else:
            of_actor.append(variable_of_train("actor_loss"))

    learn(trial, agent, 200, keep_loss)
    trial.losses = [sum(both) for both in zip(of_critic, of_actor, strict=True)]
    trial.norms = list(map(math.hypot, trial.norms[::2], trial.norms[1::2]))
