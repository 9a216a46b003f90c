"""`oce learn`."""

from pathlib import Path
from typing import Annotated

import typer

from oce_agents import MBOCEVI
from oce_envs import solve
from oce_lab.assessment import assess
from oce_lab.cli import options, output


def command(
    model: options.Model,
    risk: options.RiskOption,
    gamma: options.Gamma,
    epsilon: Annotated[float | None, typer.Option(help="The accuracy to guarantee.")] = None,
    delta: Annotated[float | None, typer.Option(help="The chance that it may fail.")] = None,
    target: options.Target = "value",
    bound: Annotated[str, typer.Option(help="theorem1, dkw or bernstein.")] = "theorem1",
    samples_per_pair: Annotated[int | None, typer.Option(help="A fixed budget a pair.")] = None,
    total_timesteps: Annotated[int | None, typer.Option(help="A fixed budget in all.")] = None,
    iterations: Annotated[int | None, typer.Option(help="Run Algorithm 2 for k steps.")] = None,
    seed: options.Seed = None,
    start: options.Start = None,
    settings: options.Settings = None,
    save: Annotated[Path | None, typer.Option(help="Write the agent to this file.")] = None,
    as_json: options.Json = False,
) -> None:
    """Learn from samples alone, then judge the result in the true model."""
    _, mdp = options.load(model, settings, start)
    agent = MBOCEVI(mdp, risk, gamma, seed)
    agent.learn(
        total_timesteps,
        samples_per_pair=samples_per_pair,
        epsilon=epsilon,
        delta=delta,
        target=target,
        bound=bound,
        max_outcomes=options.max_outcomes(mdp),
        iterations=iterations,
    )
    if save:
        agent.save(save)
    optimum = solve(mdp, agent.risk, gamma)
    verdict = assess(mdp, agent, agent.risk, gamma, optimum)
    facts = {"n_samples": agent.n_samples, **vars(verdict)}
    if epsilon is not None:
        error = verdict.value_error if target == "value" else verdict.policy_loss
        facts["within_epsilon"] = error <= epsilon
    if as_json:
        arrays = {"values": agent.values, "q_values": agent.q_values, "policy": agent.policy}
        return output.print_json(facts | arrays | output.labels(mdp))
    output.print_states(
        mdp, agent.policy, {"learned value": agent.values, "true optimum": optimum.values}
    )
    samples = f"{facts.pop('n_samples'):,}"
    output.print_facts({"samples": samples, "start": output.describe_start(mdp)} | facts)
