"""Measure embeddings through a real server, in texts a second. Figures are medians.

`gpu` serves BERT-base's shape with random weights, on texts of 256 tokens, and compares that with
the card's rate for one large GEMM. `cpu` serves all-MiniLM-L6-v2 on texts of mixed lengths, in
turns with sentence-transformers and ONNX Runtime, which needs `pip install onnxruntime`.
"""

import argparse
import http.client
import json
import os
import random
import shutil
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import grpc
import numpy as np
from tokenizers import Tokenizer

import pelton
from pelton.launching import LaunchedClient
from pelton.v1.retrieval_pb2 import EmbedRequest
from pelton.v1.retrieval_pb2_grpc import RetrievalServiceStub
from pelton.v1.text_pb2 import TokenIds
from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
LAYERS, HIDDEN, TOKENS = 12, 768, 256
BERT_BASE = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": 4 * HIDDEN,
    "num_attention_heads": 12,
    "vocab_size": 30522,
}
TEXT_FLOPS = 2 * LAYERS * TOKENS * HIDDEN * (12 * HIDDEN + 2 * TOKENS)
CALLERS, CALL_TEXTS = 16, 64
BATCHES = (4, 32)  # of the peers, which pad a batch to its longest text
SHORT_TEXT = "How does a water turbine turn a generator?"
CLS, SEP = 101, 102


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    add = parser.add_argument
    add("device", choices=["cpu", "gpu"])
    add("--tokenizer", type=Path, help="BERT's tokenizer.json (default: that of MiniLM)")
    add("--texts", type=int, help="in a run (default: 512 on the CPU, 16,384 on a GPU)")
    add("--runs", type=int, default=3, help="default: %(default)s")
    add("--threads", type=int, default=2, help="for each engine on the CPU (default: %(default)s)")
    args = parser.parse_args()
    tokenizer = args.tokenizer or find_checkpoint(MINILM, TOKENIZER_FILES) / "tokenizer.json"
    if args.device == "gpu":
        measure_gpu(tokenizer, args.texts or 16_384, args.runs)
    else:
        measure_cpu(tokenizer, args.texts or 512, args.runs, args.threads)


def measure_gpu(tokenizer: Path, count: int, runs: int) -> None:
    with TemporaryDirectory() as folder:
        shutil.copy(tokenizer, Path(folder, "tokenizer.json"))
        Path(folder, "config.json").write_text(json.dumps(BERT_BASE))
        with pelton.launch(folder, random_weights=True) as server:
            measure_served(server, tokenizer, -(-count // CALL_TEXTS), runs)


def measure_served(server: LaunchedClient, tokenizer: Path, calls: int, runs: int) -> None:
    from benchmarks.parts.card import measure_card

    matmul_rate = measure_card()[1]
    print(f"{server.info().device}; matmul rate: {matmul_rate / 1e12:,.1f} TFLOP/s")
    for name, call in {
        "gRPC": grpc_caller(server, EmbedRequest(texts=[SHORT_TEXT])),
        "HTTP": http_caller(server, [SHORT_TEXT]),
    }.items():
        print(f"one short text, {name}: {1000 * median_seconds(call, 101):.2f} ms")
    texts, ids = passages(tokenizer, [TOKENS] * CALL_TEXTS)
    from_ids = EmbedRequest(token_ids=[TokenIds(ids=each) for each in ids])
    for name, connect in {
        "gRPC, from IDs": partial(grpc_caller, server, from_ids),
        "gRPC, from text": partial(grpc_caller, server, EmbedRequest(texts=texts)),
        "HTTP, from text": partial(http_caller, server, texts),
    }.items():
        rate = calls * CALL_TEXTS / median_seconds(load(connect, calls), runs)
        print(f"{name}: {rate:,.0f} texts/s, {rate * TEXT_FLOPS / matmul_rate:.1%} of that rate")


def measure_cpu(tokenizer: Path, count: int, runs: int, threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)  # before torch loads, here and in the servers
    import torch
    from sentence_transformers import SentenceTransformer

    draw = random.Random(0)
    texts, _ = passages(tokenizer, [round(2 ** draw.uniform(3, 8)) for _ in range(count)])
    with ExitStack() as stack:
        embedders: dict[str, Callable[[list[str]], Any]] = {}
        for dtype in ("float32", "bfloat16"):
            settings = {"dtype": getattr(torch, dtype)}
            model = SentenceTransformer(MINILM, device="cpu", model_kwargs=settings)
            for batch in BATCHES:
                name = f"sentence-transformers, {dtype}, batches of {batch}"
                embedders[name] = partial(model.encode, batch_size=batch)
            server = stack.enter_context(pelton.launch(MINILM, device="cpu", dtype=dtype))
            embedders[f"pelton, {dtype}"] = partial(server.embed, progress=False)
        for batch in BATCHES:
            embedders[f"ONNX Runtime, float32, batches of {batch}"] = onnx(
                tokenizer, threads, batch
            )
        samples = [np.array(embed(texts[:32])) for embed in embedders.values()]
        jobs = {name: partial(embed, texts) for name, embed in embedders.items()}
        rates = in_turns(jobs, count, runs)
    for (name, rate), sample in zip(rates.items(), samples, strict=True):
        error = np.linalg.norm(sample - samples[0], axis=1).max()
        print(f"{name}: {rate:,.0f} texts/s; farthest from the first's vector: {error:.1e}")


def passages(tokenizer_file: Path, lengths: Sequence[int]) -> tuple[list[str], list[list[int]]]:
    """Runs of a book's words that have these lengths in tokens, and those tokens."""
    tokenizer, book = (
        load_tokenizer(tokenizer_file),
        Path(__file__).with_name("alice.txt").read_text(),
    )
    whole, draw = tokenizer.encode(book, add_special_tokens=False), random.Random(0)
    starts, ids = [start for start, _ in whole.offsets], whole.ids
    begins_word = [not token.startswith("##") for token in whole.tokens]
    spans = []
    for length in lengths:
        firsts = range(len(ids) - length)
        first = draw.choice([i for i in firsts if begins_word[i] and begins_word[i + length - 2]])
        spans.append((first, first + length - 2))
    texts = [book[starts[first] : starts[end]] for first, end in spans]
    return texts, [[CLS, *ids[first:end], SEP] for first, end in spans]


def load_tokenizer(path: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def onnx(tokenizer_file: Path, threads: int, batch: int) -> Callable[[list[str]], Any]:
    """Texts are sorted by their tokens, so that batches have the least padding."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options, tokenizer = onnxruntime.SessionOptions(), load_tokenizer(tokenizer_file)
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(MINILM_ONNX, "onnx/model.onnx"), options)

    def embed(texts: list[str]) -> Any:
        encoded = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, found = sorted(range(len(texts)), key=lambda i: len(encoded[i])), {}
        for chosen in (order[at : at + batch] for at in range(0, len(order), batch)):
            width = len(encoded[chosen[-1]])
            ids = np.array([encoded[i] + [0] * (width - len(encoded[i])) for i in chosen])
            inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
            for i, rows in zip(chosen, session.run(None, inputs)[0], strict=True):
                total = rows[: len(encoded[i])].sum(0)
                found[i] = total / np.linalg.norm(total)
        return [found[i] for i in range(len(texts))]

    return embed


def grpc_caller(server: LaunchedClient, request: EmbedRequest) -> Callable[[], None]:
    channel = grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)])
    stub: Any = RetrievalServiceStub(channel)

    def call() -> None:
        assert len(stub.Embed(request).embeddings) == len(request.texts or request.token_ids)

    return call


def http_caller(server: LaunchedClient, texts: list[str]) -> Callable[[], None]:
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
    body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()

    def call() -> None:
        connection.request("POST", "/v1/embeddings", body)
        assert len(json.load(connection.getresponse())["data"]) == len(texts)

    return call


def load(connect: Callable[[], Callable[[], None]], calls: int) -> Callable[[], None]:
    """Each caller has a connection, and makes its next call when its last has returned."""
    callers = [connect() for _ in range(min(CALLERS, calls))]

    def run(count: int) -> None:
        left = iter(range(count))
        with ThreadPoolExecutor(len(callers)) as threads:
            list(threads.map(lambda call: [call() for _ in left], callers))

    run(len(callers))  # a warm-up
    return partial(run, calls)


def in_turns(jobs: Mapping[str, Callable[[], Any]], texts: int, runs: int) -> dict[str, float]:
    rounds = [{name: seconds_of(job) for name, job in jobs.items()} for _ in range(runs)]
    return {name: texts / statistics.median(each[name] for each in rounds) for name in jobs}


def median_seconds(job: Callable[[], None], runs: int) -> float:
    return statistics.median(seconds_of(job) for _ in range(runs))


def seconds_of(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
