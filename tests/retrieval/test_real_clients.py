"""Other people's clients index, query and rerank a small corpus, on real models."""

import openai
import pytest

from tests.retrieval.models import CROSS_ENCODER, MINILM
from tests.server import Server

pytestmark = pytest.mark.slow

CORPUS = [
    "A Pelton wheel is driven by jets of water that strike its buckets.",
    "Paris is the capital of France, and its largest city.",
    "Crème brûlée is a custard under a layer of burnt sugar.",
    "Cats sleep for about fifteen hours a day.",
]
ANSWERS = {"How does a water turbine work?": 0, "Which dessert has caramel on top?": 2}


@pytest.fixture(scope="module")
def url():
    with Server("--model", MINILM, "--api-key", "key", "--workers", 1).ready() as server:
        yield f"{server.url}/v1"


def test_the_openai_sdk_finds_the_nearest_text(url):
    def embed(texts, key="key"):
        reply = openai.OpenAI(base_url=url, api_key=key).embeddings.create(
            model=MINILM, input=texts
        )
        return [each.embedding for each in reply.data]

    index = embed(CORPUS)
    for question, answer in ANSWERS.items():
        [query] = embed(question)
        scores = [sum(a * b for a, b in zip(query, each, strict=True)) for each in index]
        assert scores.index(max(scores)) == answer
    with pytest.raises(openai.AuthenticationError):
        embed("a", key="wrong")


def test_langchain_indexes_and_queries(url):
    embeddings = pytest.importorskip("langchain_openai").OpenAIEmbeddings(
        model=MINILM, base_url=url, api_key="key", check_embedding_ctx_length=False
    )
    stores = pytest.importorskip("langchain_core.vectorstores")
    store = stores.InMemoryVectorStore.from_texts(CORPUS, embeddings)
    for question, answer in ANSWERS.items():
        assert store.similarity_search(question, k=1)[0].page_content == CORPUS[answer]


def test_llamaindex_indexes_and_queries(url):
    core = pytest.importorskip("llama_index.core")
    embedding = pytest.importorskip("llama_index.embeddings.openai").OpenAIEmbedding(
        model_name=MINILM, api_base=url, api_key="key"
    )
    nodes = [core.schema.TextNode(text=text) for text in CORPUS]
    index = core.VectorStoreIndex(nodes, embed_model=embedding, transformations=[lambda same: same])
    for question, answer in ANSWERS.items():
        assert index.as_retriever(similarity_top_k=1).retrieve(question)[0].text == CORPUS[answer]


def test_coheres_clients_rerank():
    cohere = pytest.importorskip("cohere")
    with Server("--model", CROSS_ENCODER, "--api-key", "key", "--workers", 1).ready() as server:
        for kind in (cohere.Client, cohere.ClientV2):
            client = kind("key", base_url=server.url)
            for question, answer in ANSWERS.items():
                reply = client.rerank(
                    model=CROSS_ENCODER, query=question, documents=CORPUS, top_n=2
                )
                first, second = reply.results
                assert first.index == answer and first.relevance_score > second.relevance_score
            with pytest.raises(cohere.BadRequestError, match="document 0, with its query, has"):
                client.rerank(model=CROSS_ENCODER, query="a", documents=["word " * 600])
