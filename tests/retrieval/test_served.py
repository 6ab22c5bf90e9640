"""Embeddings and reranking through a real server, on small random models."""

import asyncio
import base64
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import grpc
import numpy as np
import pytest

import pelton
from tests.loadtest.locust_run import locust_command
from tests.retrieval.models import LIMIT, QUERY, TEXTS, Local
from tests.server import PELTON, TIMEOUT, Server, metric, wait_for

SHORT, LONG = TEXTS[:-1], TEXTS[-1]


def serving(folder, *flags):
    flags = ("--model", folder, "--served-name", "m", "--device", "cpu", "--workers", 1, *flags)
    with Server(*flags, env={"OMP_NUM_THREADS": "1"}).ready() as server, server.client() as client:
        server.python = client
        yield server
        assert "Traceback" not in server.output


@pytest.fixture(scope="module")
def embedder(saved):
    """Its steps cut most texts in two, and an urgent call preempts another."""
    strain = ("--step-tokens", 50, "--max-running", 2)
    yield from serving(saved("bert"), *strain, "--weights-root", saved("bert"))


@pytest.fixture(scope="module")
def reranker(saved):
    yield from serving(saved("qwen3-reranker"), "--max-waiting", 300)


def post(server, route, **body):
    try:
        with urlopen(Request(server.url + route, json.dumps(body).encode()), timeout=TIMEOUT) as r:
            return json.load(r)
    except HTTPError as error:
        return {"status": error.code, **json.load(error)["error"]}


def vectors(server, **body):
    return [each["embedding"] for each in post(server, "/v1/embeddings", **body)["data"]]


def test_every_way_in_gives_the_bits_of_the_engine(embedder, saved):
    wanted = Local(saved("bert"), device="cpu")(TEXTS).tolist()
    assert embedder.python.embed(TEXTS, truncate=True) == wanted
    assert vectors(embedder, input=TEXTS, truncate=True) == wanted
    assert vectors(embedder, input=LONG, truncate_prompt_tokens=-1) == wanted[-1:]
    encoded = vectors(embedder, model="m", input=SHORT, encoding_format="base64")
    assert [np.frombuffer(base64.b64decode(e), "<f4").tolist() for e in encoded] == wanted[:-1]
    ids = [embedder.python.tokenize(text) for text in TEXTS]
    assert embedder.python.embed(ids, truncate=True) == wanted
    assert vectors(embedder, input=[], token_ids=ids[0]) == wanted[:1]
    usage = post(embedder, "/v1/embeddings", input=TEXTS, truncate="END")["usage"]
    assert usage["total_tokens"] == sum(min(len(each), LIMIT) for each in ids)

    async def embed():
        async with pelton.AsyncClient(embedder.address) as client:
            return await client.embed(SHORT), await client.embed(SHORT * 20, progress=False)

    assert asyncio.run(embed()) == (wanted[:-1], wanted[:-1] * 20)


def test_prompts_dimensions_and_lower_limits_apply(embedder):
    embed, text = embedder.python.embed, TEXTS[0]
    prompted = embed([f"Find this: {text}"])
    assert embed([text], prompt_name="query") == prompted == embed([text], prompt="Find this: ")
    assert vectors(embedder, input=text, input_type="search_query") == prompted
    start = np.array(embed([text])[0][:32])
    [cut] = vectors(embedder, input=text, dimensions=32)
    np.testing.assert_allclose(cut, start / np.linalg.norm(start), rtol=1e-6)
    ids = embedder.python.tokenize(LONG)
    assert embed([LONG * 1000], max_tokens=10) == embed([ids[:9] + ids[-1:]])


def test_many_texts_show_a_bar_and_have_the_same_bits_under_load(embedder, capsys):
    texts = [f"{TEXTS[index % 7][:20]} {index}" for index in range(300)]
    before = metric(embedder.url, "pelton_prompt_tokens_total")
    with ThreadPoolExecutor(3) as threads:
        alone = threads.map(lambda text: embedder.python.embed([text], priority=-1)[0], texts[::10])
        together = embedder.python.embed(texts)
    assert list(alone) == together[::10] and "300/300" in capsys.readouterr().err
    tokens = sum(len(embedder.python.tokenize(text)) for text in texts + texts[::10])
    assert metric(embedder.url, "pelton_prompt_tokens_total") - before == tokens
    with pytest.raises(pelton.Error, match=r"input 300 has \d+ tokens"):
        embedder.python.embed([*texts, LONG], progress=False)
    assert embedder.python.embed([]) == []
    with pytest.raises(TypeError, match="not one string"):
        embedder.python.embed("text")


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("/v1/embeddings", {"input": ["a", "~" * 4000]}, "input 1 has 4002 tokens, but the model"),
        ("/v1/embeddings", {"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [9906]}, "token_ids"),
        ("/v1/embeddings", {"input": []}, "needs at least one"),
        ("/v1/embeddings", {"input": ["a", None]}, "input[1] is null"),
        ("/v1/embeddings", {"input": [""] * 4097}, "at most 4096"),
        ("/v1/embeddings", {"input": "a", "token_ids": [1]}, "give only one"),
        ("/v1/embeddings", {"token_ids": [[1], []]}, "input 1 has no tokens"),
        ("/v1/embeddings", {"token_ids": [[512]]}, "outside the vocabulary"),
        ("/v1/embeddings", {"input": "a", "dimensions": 129}, "129, but the limit is 128"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions is 0"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "x"}, "has 'query', 'document'"),
        ("/v1/embeddings", {"input": "a", "truncate": "START"}, 'truncate is "START"'),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "leaves no room"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 97}, "the model takes 96"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "it embeds: use /v1/embeddings"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "it embeds"),
    ],
)
def test_a_bad_request_gets_a_400_that_says_why(embedder, route, body, message):
    refusal = post(embedder, route, **body)
    assert refusal["status"] == 400 and message in refusal["message"]


def test_a_model_that_generates_says_so(scripted_server, scripted_client):
    assert "it generates: use /v1/chat" in post(scripted_server, "/v1/embeddings")["message"]
    with pytest.raises(pelton.Error, match="does not rerank") as raised:
        scripted_client.rerank("a", ["b"])
    assert raised.value.code is grpc.StatusCode.FAILED_PRECONDITION


@pytest.mark.slow
def test_a_call_outlives_its_engine_and_a_hang_up_frees_it(embedder):
    wanted = embedder.python.embed(SHORT)
    assert "only pause" in post(embedder, "/update_weights", weight_dir=".")["message"]
    embedder.python.pause()
    with pytest.raises(pelton.Error, match="DEADLINE_EXCEEDED"):
        embedder.python.embed(SHORT, timeout=0.5)
    wait_for(lambda: metric(embedder.url, "pelton_requests_waiting") == 0)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(embedder.python.embed, SHORT)
        wait_for(lambda: metric(embedder.url, "pelton_requests_waiting") == 1)
        [engine] = embedder.listeners(embedder.ports[2])
        engine.kill()
        wait_for(lambda: metric(embedder.url, "pelton_resumed_total") == 1)
        embedder.python.wait_until_ready(TIMEOUT)
        embedder.python.resume()
        assert call.result(TIMEOUT) == wanted


@pytest.mark.slow
def test_every_rerank_route_gives_the_scores_of_the_engine(reranker, saved):
    scores = Local(saved("qwen3-reranker"), device="cpu")(TEXTS).tolist()
    best = sorted(enumerate(scores), key=lambda each: -each[1])
    ranked = reranker.python.rerank(QUERY, TEXTS, truncate=True)
    assert [(each.index, each.score) for each in ranked] == best
    body = {"query": QUERY, "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "truncate": True}
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        reply = post(reranker, route, **body, top_n=3)
        assert [(each["index"], each["relevance_score"]) for each in reply["results"]] == best[:3]
        document = None if route == "/v2/rerank" else {"text": TEXTS[best[0][0]]}
        assert reply["results"][0].get("document") == document
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 16 * len(TEXTS)
    for queries in (QUERY, [QUERY] * len(TEXTS)):
        data = post(reranker, "/score", text_1=queries, text_2=TEXTS, truncate=True)["data"]
        assert [each["score"] for each in data] == scores
    cut = reranker.python.detokenize(reranker.python.tokenize(LONG)[:5])
    [result] = post(reranker, "/v2/rerank", query="a", documents=[LONG], max_tokens_per_doc=5)[
        "results"
    ]
    assert result["relevance_score"] == reranker.python.rerank("a", [cut])[0].score


@pytest.mark.slow
def test_reranking_refuses_bad_pairs_and_takes_more_documents_than_the_queue(reranker):
    message = post(reranker, "/rerank", query="a", documents=["b", LONG])["message"]
    assert message.startswith("document 1, with its query, has ")
    assert (
        "2 queries for 3" in post(reranker, "/score", text_1=["a"] * 2, text_2=["b"] * 3)["message"]
    )
    assert "it reranks: use /v1/rerank" in post(reranker, "/v1/embeddings", input="a")["message"]
    ranked = reranker.python.rerank("a", ["b"] * 700)
    assert [each.index for each in ranked] == list(range(700))

    def tokens(document):
        return post(reranker, "/rerank", query="a", documents=[document])["usage"]["total_tokens"]

    assert tokens("<|end|>") > tokens("") + 1  # a document cannot write a control token


@pytest.mark.slow
def test_a_batch_file_embeds_and_reranks(embedder, reranker, tmp_path):
    def run(server, *rows):
        source, target = tmp_path / "rows.jsonl", tmp_path / f"{server.ports[0]}.jsonl"
        source.write_text("\n".join(map(json.dumps, rows)))
        subprocess.run([*PELTON, "batch", source, target, "--url", server.url], check=True)
        return [json.loads(line)["response"]["body"] for line in target.read_text().splitlines()]

    row = {"custom_id": "a", "url": "/v1/embeddings", "body": {"model": "m", "input": SHORT}}
    for body in run(embedder, row, {"input": SHORT}):
        assert [each["embedding"] for each in body["data"]] == embedder.python.embed(SHORT)
    [body] = run(reranker, {"query": "a", "documents": ["b"]})
    assert body["results"][0]["relevance_score"] == reranker.python.rerank("a", ["b"])[0].score


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("scenario", ["embed", "rerank"])
def test_locust_loads_it(request, scenario, tmp_path):
    server = request.getfixturevalue({"embed": "embedder", "rerank": "reranker"}[scenario])
    options = (f"--scenario={scenario}", "--run-time=2s", "--users=2", "--prompt-words=8")
    subprocess.run(locust_command(server.address, tmp_path, *options), check=True)
    [stage] = json.loads((tmp_path / "summary.json").read_text())["stages"]
    assert stage["requests"] and stage["output_tokens"] > 32 * stage["requests"]
