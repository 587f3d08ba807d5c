"""Reserves the cost of a call from the budgets of the agent, the task, its parent and its team."""
