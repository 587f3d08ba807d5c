"""The pages, and the forms on them."""

from retinue.console.pages import actions, agents, cost, events, holds, inbox, task, task_list, trying

ROUTERS = [page.router for page in (inbox, holds, task_list, actions, task, events, trying, cost, agents)]
