"""Learners for recursive OCE risk. They see samples, never a model's true probabilities."""

from oce_agents.base import Agent
from oce_agents.mb_oce_vi import MBOCEVI

__all__ = ["MBOCEVI", "Agent"]
