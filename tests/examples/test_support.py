import orjson
import pytest

from retinue import load_team

TICKET = (
    "Hi!\n\nI forgot my password. Why was I charged twice? And do you have an office in Lisbon? Thanks, Sam"
)


def test_a_weak_match_is_refused_however_sure_the_model_is(run_team, scripted_model):
    scripted_model.always("picker", lambda request: {"article": request.input.partition(":")[0]})
    reply = run_team("examples/support", TICKET).data
    assert "Reset a forgotten password" in reply
    assert reply.endswith("Needs a person: question 3.")


@pytest.mark.parametrize(
    ("ticket", "questions"),
    [
        ("1. How do I export?\n2. Where is my invoice?", ["How do I export?", "Where is my invoice?"]),
        ("Hello. Cancel my subscription. Thank you!", ["Cancel my subscription."]),
        ("the app is slow", ["the app is slow"]),
    ],
)
def test_a_ticket_is_split_into_its_sentences(ticket, questions):
    assert load_team("examples/support").tools["ticket.split"].function(ticket) == questions


@pytest.mark.usefixtures("real_local_model")
@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_a_new_team_answers_a_ticket_with_the_real_local_model(alone):
    await alone.cli("new", alone.name)
    ran = await alone.cli("run", alone.name, TICKET, "--json")
    assert ran.returncode == 0, ran.stderr
    envelope = orjson.loads(ran.stdout)
    assert "reset link" in envelope["data"]
    assert "Request a refund" in envelope["data"]
    assert envelope["data"].endswith("Needs a person: question 3.")
    assert await alone.column("tasks", "input_tokens + output_tokens") == [envelope["meta"]["tokens"]]
    assert not any(await alone.column("model_calls", "estimated"))
