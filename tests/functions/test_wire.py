import json

from retinue.functions.wire import read_response


def test_streamed_calls_that_share_an_index_stay_apart_and_mistrals_cached_tokens_count():
    def chunk(id, name, arguments):
        call = {"index": 0, "id": id, "function": {"name": name, "arguments": arguments}}
        return {"choices": [{"delta": {"tool_calls": [call]}}]}

    usage = {"usage": {"prompt_tokens": 9, "completion_tokens": 2, "num_cached_tokens": 4}}
    chunks = [chunk("a", "pay", '{"n":'), chunk("a", "pay", "1}"), chunk("b", "pay", "{}"), usage]
    body = "".join(f"data: {json.dumps(it)}\n\n" for it in chunks)
    response = read_response("chat/completions", body, is_stream=True)
    assert [(it.name, it.arguments) for it in response.calls] == [("pay", '{"n":1}'), ("pay", "{}")]
    assert response.usage.cached_tokens == 4
