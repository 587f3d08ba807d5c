from rig import write_team

from retinue import load_team


def test_each_team_imports_its_own_modules(tmp_path):
    tools = """
        from lib.db import NAME
        @tool(effect="read")
        def where():
            import lib.db, config
            return NAME, lib.db.NAME, config.NAME
    """
    teams = {}
    for region in ("eu", "us"):
        (tmp_path / region / "lib").mkdir(parents=True)
        (tmp_path / region / "config.py").write_text(f"NAME = {region!r}")
        (tmp_path / region / "lib/db.py").write_text("from config import NAME")
        teams[region] = load_team(write_team(tmp_path / region, "flow: [{tool: where}]", tools))
    for region, team in teams.items():
        assert team.tools["where"].function() == (region,) * 3


def test_other_decorators_run_whether_above_or_below(tmp_path):
    tools = """
        from functools import lru_cache, wraps
        def guarded(function):
            return wraps(function)(lambda: "refused")
        @guarded
        @tool
        @lru_cache
        def wipe(): return "wiped"
    """
    assert (
        load_team(write_team(tmp_path, "flow: [{tool: wipe}]", tools)).tools["wipe"].function() == "refused"
    )
