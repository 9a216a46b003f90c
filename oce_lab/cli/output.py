"""What the commands print, as tables or as JSON."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from oce_envs import MDP, Chance, ConstrainedSolution, Solution
from oce_envs.tools import Policy, progress
from oce_lab.cli.rule import describe_rule
from oce_lab.text import (
    COLLAPSE_NOTE,
    action_texts,
    cost_fields,
    format_cell,
    format_table,
    label_json,
    paragraph,
    risk_kind,
    risk_name,
    text_among,
)

MAX_ROWS = 50
_TEXT_OR_NOT_FINITE = re.compile(r'("(?:[^"\\]|\\.)*")|NaN|-?Infinity')


def with_progress(command: Callable[..., None]) -> Callable[..., None]:
    """Show a bar while the command runs. All that prints here takes it away first."""
    return progress.shown()(command)


def print_json(result: Any) -> None:
    """Strict JSON, in which null stands for what is not finite, such as an unavailable Q."""
    progress.clear_bar()
    text = json.dumps(result, default=_plain)
    if "NaN" in text or "Infinity" in text:
        text = _TEXT_OR_NOT_FINITE.sub(lambda match: match[1] or "null", text)
    print(text)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return vars(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping | range):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"JSON has no {type(value).__name__}")


def print_text(text: str) -> None:
    progress.clear_bar()
    print(text, end="\n\n")


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[Any]]) -> None:
    print_text(format_table(header, rows))


def print_facts(facts: Mapping[str, Any]) -> None:
    print_table(None, ((name.replace("_", " "), value) for name, value in facts.items()))


def print_notes(*notes: str | None) -> None:
    for note in filter(None, notes):
        print_text(paragraph(note))


def print_assumptions(solution: Solution) -> None:
    """One to a line, as Python shows them."""
    if solution.notes:
        print_text("\n".join(map(format_cell, solution.notes)))


def print_first_rows(
    header: Sequence[str], row: Callable[[int], Sequence[Any]], states: Any
) -> None:
    print_table(header, map(row, states[:MAX_ROWS]))
    if len(states) > MAX_ROWS:
        print_text(f"The first {MAX_ROWS} of {len(states):,} states; --json has them all.")


def describe_start(mdp: MDP) -> str:
    starts = np.flatnonzero(mdp.initial)
    if not starts.size:
        return "none; give --start"
    if starts.size > 1:
        return f"{starts.size} states"
    return f"state {text_among(mdp.state_labels)(mdp.state_labels[starts[0]])}"


def describe_risk(risk: object, of: str | None = None) -> str:
    if isinstance(risk, Chance):
        return f"{risk}, the chance of a total {of or 'return'} of {risk.at_least:.10g} or more"
    if risk_kind(risk) == "static":
        return f"{risk_name(risk)}, of the total {of or 'return'}"
    return risk_name(risk) + f", of {of}" * bool(of)


def risk_fields(risk: object, from_costs: bool) -> dict[str, Any]:
    """For JSON: what the numbers measure. `risk` is a spelling that `solve` reads."""
    return {"risk": str(risk), "risk_kind": risk_kind(risk)} | cost_fields(from_costs)


def collapse_fields(
    collapsed: bool, value: str = "start value", of: str | None = None
) -> dict[str, Any]:
    reason = COLLAPSE_NOTE.replace("higher", "lower") if of else COLLAPSE_NOTE
    note = f"The {value} has collapsed to the worst case: it {reason}"
    return {"collapsed": collapsed, "note": note if collapsed else None}


def print_policy(
    model: Any,
    policy: Policy,
    columns: Mapping[str, Any],
    starts: Any = None,
    plan: Solution | None = None,
) -> None:
    """The most probable action at step 0, in each state or only in the `starts`.

    A static `plan` adds its rule in words. The actions are named if `model` has names for them.
    """
    labels, chances = policy.domain.state_labels, policy.table(starts)
    text, names = text_among(labels), action_texts(model, policy.domain.action_labels)

    def row(s: int) -> Sequence[Any]:
        action, chance = names[chances[s].argmax()], chances[s].max()
        action = "-" if not chance else action if chance == 1 else f"{action} ({chance:.0%})"
        return text(labels[s]), action, *(float(column[s]) for column in columns.values())

    if starts is None:
        print_first_rows(("state", "action", *columns), row, range(len(labels)))
    else:
        print_first_rows(("start state", "first action"), row, starts)
    if starts and plan is not None:
        print_text(describe_rule(model, plan.to_table()))
    elif len(policy.sides) > 1:
        print_text("Later actions depend on a coin, which is tossed once at the start.")
    elif policy.memory is not None and policy.memory.is_timeless:
        print_text("Later actions depend on the policy's memory.")
    elif policy.memory is not None:
        print_text(
            f"Later actions depend on the step and on the {policy.signal or 'rewards'} so far."
        )
    elif not policy.is_stationary:
        print_text("Later actions depend on the step.")


def policy_fields(policy: Policy, starts: Any = None) -> dict[str, Any]:
    """For JSON: the policy in indices and in labels, or only its first actions in the `starts`."""
    domain, likeliest = policy.domain, policy.likeliest(starts).tolist()
    actions = list(map(label_json, domain.action_labels))
    if starts is not None:
        chances = policy.table(starts).max(axis=1)
        first = [
            {"state": label_json(domain.state_labels[s]), "action": actions[likeliest[s]]}
            | {"probability": chances[s]}
            for s in starts
        ]
        return {"first_actions": first, "has_budget": policy.has_budget}
    chosen = zip(likeliest, domain.has_action.tolist(), strict=True)
    return {
        "policy": policy.to_array() - (0 if policy.is_random else domain.first_action),
        "state_labels": list(map(label_json, domain.state_labels)),
        "action_labels": actions,
        "policy_labels": [actions[a] if has_action else None for a, has_action in chosen],
    }


def starts_only(mdp: MDP, solution: Solution) -> list[int] | None:
    """The states in which play can start, for a static risk or a policy that was made for one."""
    has_table = "policy" in solution.to_dict() and not solution.to_policy().repeats
    return None if has_table else mdp.starts.tolist()


def setting_facts(mdp: MDP, solution: Solution) -> dict[str, Any]:
    given = {name: x for name, x in vars(solution.criterion).items() if x is not None}
    return given | {"start": describe_start(mdp)}


def constrained_facts(plan: ConstrainedSolution) -> dict[str, Any]:
    return {
        "mean": plan.mean,
        "error bound": f"{plan.error_bound:.1e}",
        "constraint": plan.constraint,
        "proven to reach": plan.constrained_value,
        "price": f"{plan.price:.4g} of the mean, beside the risk-neutral optimum",
        "marginal price": f"about {plan.marginal_price:.3g} for each further unit of safety",
    }


def print_solution(
    model: Any,
    mdp: MDP,
    solution: Solution,
    collapsed: bool,
    as_json: bool,
    with_rule: bool = False,
) -> None:
    """The start value comes first, then any note on it, and then the table of states."""
    policy, starts = solution.to_policy(), starts_only(mdp, solution)
    criterion = vars(solution.criterion)
    fields = risk_fields(solution.risk, mdp.from_costs and not solution.of)
    fields |= collapse_fields(collapsed, of=solution.of)
    if as_json:
        return print_json(solution.to_dict() | criterion | policy_fields(policy, starts) | fields)
    value: Any = "none, since the model has no start"
    bound = f"{solution.error_bound:.1e}"
    if mdp.initial.any():
        value = solution.start_value
        bound = f"{solution.start_error_bound:.1e}" + f" ({bound} over all states)" * (not starts)
    facts = {
        "start value": value,
        "risk": describe_risk(solution.risk, solution.of),
        "error bound": bound,
    }
    if isinstance(solution, ConstrainedSolution):
        facts = constrained_facts(solution)
    print_facts(facts | setting_facts(mdp, solution))
    print_assumptions(solution)
    print_notes(fields["cost_note"], fields["note"])
    columns = {} if starts else {"value": solution.values}
    print_policy(model, policy, columns, starts, solution if with_rule else None)
