"""The ids of a batch's rows, for a team with secrets."""

import pytest

from retinue import RetinueError
from retinue.schemas.values.value import digest
from retinue.trials.cases import Case
from retinue.trials.row_ids import ids_of

ROWS = [Case(1, {"pin": 1234}), Case(2, {"pin": 1234}), Case(3, {"pin": 9})]
GUESS = digest({"pin": 1234}, "default")[:12]


def ids(keys, started=(), hides=True):
    return ids_of(ROWS, "b", "default", keys=keys, hides=hides, started=started)


def test_a_secret_cannot_be_guessed_from_an_id_without_the_key():
    assert ids([])[:2] == ids(["k"], hides=False)[:2] == [f"b-{GUESS}", f"b-{GUESS}.2"]
    assert GUESS not in " ".join(ids(["k"])) and len(set(ids(["k"]))) == 3


def test_a_row_that_has_run_keeps_its_id_when_a_key_is_added_or_replaced():
    plain, old = ids([]), ids(["old"])
    assert ids(["new", "old"], [plain[0], old[1]]) == [plain[0], old[1], ids(["new"])[2]]
    for keys in ([], ["new"]):
        with pytest.raises(RetinueError, match="set that key too"):
            ids(keys, old[:1])


@pytest.mark.services
async def test_a_batch_with_keyed_ids_runs_each_row_once(rig):
    rig.write(
        "input_schema: {pin: int}\nsensitive: [input.pin]\nflow: [{tool: pay}]",
        "@tool\ndef pay(pin): did(pin)",
    )
    (rig.folder / "rows.csv").write_text("pin\n1234\n")
    codes = [
        (await rig.cli("batch", ".", "rows.csv", RETINUE_LEDGER_KEY=key)).returncode for key in ("k", "k", "")
    ]
    assert (codes, rig.effects) == ([0, 0, 2], ["1234"])
    assert GUESS not in (await rig.column("tasks", "trace_id"))[0]
