"""The docs' tables and links are right. test_pages.py runs their examples."""

import re
from pathlib import Path

import pytest
from manual import reference

from retinue.schemas.memory import CacheSettings, MemorySettings
from retinue.schemas.team_file.agent import Agent, BreakerSettings, Grant
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.team_file.contract import Action, Rule
from retinue.schemas.team_file.llm import Llm, Provider
from retinue.schemas.team_file.mcp import McpServer, OAuth
from retinue.schemas.team_file.steps import KINDS
from retinue.schemas.team_file.team import ConversationSettings, Team
from retinue.schemas.team_file.verdict import Review
from retinue.teams.expressions.library import FILTERS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES if page.name != "python-reference.md")


@pytest.mark.services
async def test_the_listed_columns_are_the_views(rig):
    views = re.findall(r"^\| `(\w+)` \|.*\| `(.*)` \|$", (ROOT / "docs/sql.md").read_text(), re.MULTILINE)
    assert views
    for view, listed in views:
        columns = [row["name"] for row in await rig.client.sql(f"DESCRIBE {view}")]
        assert columns == ["trace_id", "task_id", "team", "tenant", *listed.split(", ")]


def test_every_key_and_filter_is_described():
    sections = [
        Team,
        Agent,
        Budget,
        Grant,
        Llm,
        Provider,
        BreakerSettings,
        McpServer,
        OAuth,
        Review,
        MemorySettings,
        Action,
        Rule,
        ConversationSettings,
        CacheSettings,
        *KINDS.values(),
    ]
    names = {key for section in sections for key in section.known_keys()} | set(FILTERS)
    assert [name for name in sorted(names) if not re.search(rf"[`{{ ]{name}:|`{name}`", MANUAL)] == []


@pytest.mark.parametrize("source", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(source):
    for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text()):
        text = (source.parent / (file or source.name)).read_text(errors="replace")  # It may be a picture.
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings),
        ]


def test_the_python_reference_is_that_of_the_source():
    assert (ROOT / "docs/python-reference.md").read_text() == reference.page(), "run `make reference`"
