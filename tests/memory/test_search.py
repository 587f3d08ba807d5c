import orjson
import pytest
from aiohttp import web

from retinue.memory.relations import relations_in
from retinue.memory.words import passages_of

PLAIN = "flow: [{tool: knowledge.search}]"
FACTS = {
    "en": (
        "The princess holds the fan.",
        "The fan puts out the mountain's fire.",
        "Who can help with the fire?",
    ),
    "zh": ("铁扇公主持有芭蕉扇。", "芭蕉扇能熄灭火焰山的火。", "谁能帮忙灭火？"),
}


@pytest.fixture
async def memory(rig):
    await rig.enter_async_context(rig.client.worker())
    return await rig.client.memory(rig.write(PLAIN))


def files(folder, **contents):
    for name, content in contents.items():
        (file := folder / name.replace("__", "/").replace("_", ".")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


async def first(memory, query, **options):
    return (await memory.search(query, **options))[0].key


@pytest.mark.services
async def test_meaning_keywords_and_chinese_each_find_their_entry(memory, tmp_path):
    long = "# Manual\n\n" + "The garden has roses. " * 300 + "\n\nThe boiler is reset with the red lever."
    await memory.add(
        files(
            tmp_path / "d",
            car_md="Automobiles must be serviced every year.",
            e17_md="Error E4017 means that the pump is blocked.",
            e18_md="Error E4018 means that the pump is blocked.",
            refund_md="退款会在五个工作日内退回原来的银行卡。",
            password_md="忘记密码时，请在登录页面点击重置。",
            invoice_md="发票可以在账单页面下载。",
            manual_md=long,
        )
    )
    queries = {"how often does my car need a check-up": "car", "e4018": "e18", "Ｅ４０１７": "e17"}
    queries |= {"怎么退款": "refund", "我的密码忘了": "password", "在哪里开发票": "invoice"}
    assert {it: await first(memory, it) for it in queries} == {
        it: f"d/{key}.md" for it, key in queries.items()
    }
    [hit] = await memory.search("reset the boiler", limit=1)
    assert ("red lever" in hit.text, hit.whole, (await memory.read(hit.key)).text) == (True, False, long)
    assert await first(memory, "pump", prefix="d/in") == "d/invoice.md"
    assert await memory.search("pump", within="1ms") == []
    assert await memory.search("'\\ {x:String} %s") != []


@pytest.mark.services
@pytest.mark.parametrize("language", FACTS)
async def test_two_facts_lead_to_whoever_can_help(memory, language):
    holder, use, question = FACTS[language]
    for key, text in {"holder": holder, "use": use, "noise": "The monkey holds the staff."}.items():
        await memory.write(key, text)
    leads = await memory.related(question)
    assert [[link.key for link in it.path] for it in leads] == [["use"], ["use", "holder"]]
    assert leads[-1].entity in ("princess", "铁扇公主")
    assert [it.key for it in await memory.search(entity=leads[-1].entity)] == ["holder"]
    assert len(await memory.related(question, hops=1)) == 1
    await memory.retract("use")
    assert await memory.related(question) == []


@pytest.mark.parametrize(
    ("sentence", "triple"),
    [
        (
            "Billing service depends on the orders database.",
            ("Billing service", "depends on", "orders database"),
        ),
        ("Ann owns payments-api", ("Ann", "owns", "payments-api")),
        ("The fan does not stop the rain.", ("fan", "does not stop", "rain")),
        ("It is broken.", None),
        ("Who holds the fan?", None),
    ],
)
def test_a_plain_statement_is_a_relation(sentence, triple):
    assert [tuple(vars(it).values()) for it in relations_in(sentence)] == ([triple] if triple else [])


def test_passages_lose_no_text_and_stay_short():
    text = "x" * 30_000 + " 长" * 900 + ". A sentence. " * 50
    passages = passages_of(text)
    assert ("".join(passages).replace(" ", ""), max(map(len, passages)) <= 401) == (
        text.replace(" ", ""),
        True,
    )


async def test_importing_again_changes_only_what_changed(memory, tmp_path):
    folder = files(
        tmp_path / "kb",
        a_md="---\ntitle: First\n---\nAlpha {{ x }}.",
        gone_txt="Soon gone.",
        bad_txt="Kept.",
        rows_csv="ID;Text;Team\n1;One.;red\n2;Two.;blue\n",
        deep__lines_jsonl='{"text": "Three."}\n"Four."\n',
        picture_png=b"\x89PNG",
    )
    report = await memory.add(folder)
    assert (report.added, len(report.skipped), (await memory.read("kb/rows.csv#2")).data["team"]) == (
        7,
        1,
        "blue",
    )
    await memory.retract("kb/a.md")
    (folder / "gone.txt").unlink()
    files(
        folder,
        rows_csv="\ufeffOur rows\r\n\r\nid,text,team\r\n2,Two.,blue\r\n1,Uno.,red\r\n",
        bad_txt=b"caf\xe9",
    )

    report = await memory.add(folder)
    counts = {"added": 0, "replaced": 1, "unchanged": 3, "removed": 1, "retracted": 1}
    assert (report.model_dump(include=set(counts)), "bad.txt:1: this is not UTF-8" in report.problems[0]) == (
        counts,
        True,
    )
    assert sorted(it.text for it in await memory.search(limit=50)) == [
        "Four.",
        "Kept.",
        "Three.",
        "Two.",
        "Uno.",
    ]
    assert (await memory.add(folder, restore=True)).added == 1


async def test_an_import_loses_nothing_to_a_namesake_a_move_or_a_spoilt_file(memory, tmp_path):
    eu = files(tmp_path / "eu/kb", faq_csv="id,text\n#1,Café.\n#2,Two.\n", a_md="A.", b_md="B.")
    await memory.add(eu)
    report = await memory.add(files(tmp_path / "us/kb", faq_csv="id,text\n9,Nine.\n"))
    assert (report.added, report.removed, "rename this one" in report.problems[0]) == (0, 0, True)
    moved = eu.parent.rename(tmp_path / "moved") / "kb"
    (moved / "b.md").unlink()
    for spoilt in (b"", "id,text\n#1,Café.".encode("cp1252")):
        assert (await memory.add(files(moved, faq_csv=spoilt))).kept == 2
    assert sorted(it.text for it in await memory.search()) == ["A.", "Café.", "Two."]


async def test_a_retracted_text_stays_out_whatever_changes_around_it(memory, tmp_path):
    await memory.add(files(tmp_path / "kb", r_csv="id,text,exported\n1,Wrong.,May\n"))
    await memory.retract("kb/r.csv#1")
    for row in ("1,Wrong.,June", "2,wrong,June", "1,Right.,June", "1,Wrong.,May"):
        await memory.add(files(tmp_path / "kb", r_csv=f"id,text,exported\n{row}\n"))
    assert [it.text for it in await memory.search()] == ["Right."]


@pytest.mark.services
async def test_a_new_embedder_reindexes_and_never_meets_the_old_vectors(rig, memory, monkeypatch):
    asked = []

    async def embeddings(request):
        body = await request.json()
        asked.append((request.headers["Authorization"], sorted(body["input"])))
        vectors = [[1, 0, 0] if "猫" in it or "cat" in it else [0, 1, 0] for it in body["input"]]
        return web.json_response({"data": [{"index": n, "embedding": it} for n, it in enumerate(vectors)]})

    app = web.Application()
    app.router.add_post("/v1/embeddings", embeddings)
    await (runner := web.AppRunner(app)).setup()
    rig.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    await memory.write("cat", "The cat sleeps.")
    await memory.write("dog", "The dog barks.")
    assert await first(memory, "puppy") == "dog"

    monkeypatch.setenv("OPENAI_API_KEY", "not-for-this-server")
    provider = f"providers: {{scripted: {{base_url: 'http://127.0.0.1:{runner.addresses[0][1]}/v1'}}}}"
    other = await rig.client.memory(rig.write(f"{provider}\nmemory: {{embedder: 'scripted:e'}}\n{PLAIN}"))
    assert (await first(other, "猫"), await first(memory, "puppy")) == ("cat", "dog")
    assert sorted(asked) == [("Bearer none", ["The cat sleeps.", "The dog barks."]), ("Bearer none", ["猫"])]


@pytest.mark.services
async def test_the_commands_and_a_teams_own_folder(rig):
    files(rig.folder, kb__rule_md="# Refunds\n\nRefunds take 30 days.", own_txt="Acme gets free refunds.")
    await rig.serve("memory: {import: kb/}\n" + PLAIN)

    async def keys(*options):
        found = await rig.cli("memory", "search", rig.name, "refund", "--json", *options)
        return sorted(it["key"] for it in orjson.loads(found.stdout))

    assert [it["key"] for it in (await (await rig.start("refund")).result()).data] == ["kb/rule.md"]
    assert (await rig.cli("memory", "add", ".", "own.txt", "--tenant", "acme")).stdout.startswith("1 added")
    assert (await keys("--tenant", "acme"), await keys()) == (["kb/rule.md", "own.txt"], ["kb/rule.md"])
    assert (await rig.cli("memory", "retract", ".", "kb/rule.md", "--tenant", "acme")).returncode == 2
    assert (
        "for all tenants"
        in (await rig.cli("memory", "retract", ".", "kb/rule.md", "--all-tenants", "--by", "ann")).stdout
    )
    assert (await (await rig.start("refund")).result()).data == []
    assert "retracted  ann" in (await rig.cli("memory", "history", ".")).stdout
