"""Measures emulated file search through the public API: ranking, indexing, scaling, and a search of 100,000 chunks.

Each benchmark runs on SQLite and, if TEST_POSTGRES_URL is set, on PostgreSQL. `fused` runs only when it is named, and
needs onnxruntime, tokenizers<1 and huggingface_hub.
"""

import gzip
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
import uuid
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
from bench import report_result

import shim

DATASET_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "retrieval"
MIN_NDCG = {"scifact": 0.68, "xquad-en": 0.95, "xquad-zh": 0.95}
MODEL = "Xenova/all-MiniLM-L6-v2"
FILES_PER_BATCH = 500
LARGE_FILE_COUNT = 9_400  # With 16 abstracts per file, this gives over 100,000 chunks of the default size.


@cache
def load_dataset(name):
    with gzip.open(DATASET_DIRECTORY / f"{name}.json.gz") as file:
        return json.load(file)


@cache
def load_embedder():
    import numpy as np
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model_quantized.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def embed_text(text):
        ids = np.array([tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return model.run(None, inputs)[0][0].mean(axis=0).tolist()

    return embed_text


class EmbeddingsHandler(BaseHTTPRequestHandler):
    """A backend that serves only /embeddings."""

    def do_GET(self):
        self.send_json(404, {"error": {"message": "Not found"}})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.path.endswith("/embeddings"):
            return self.do_GET()
        texts = json.loads(body)["input"]
        vectors = map(load_embedder(), [texts] if isinstance(texts, str) else texts)
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return self.send_json(200, {"object": "list", "model": MODEL, "data": data})

    def send_json(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def create_store(database):
    if database == "SQLite":
        with tempfile.TemporaryDirectory() as directory:
            yield f"sqlite:///{directory}/store.db"
        return
    import psycopg

    server, schema = os.environ["TEST_POSTGRES_URL"], f"bench_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"create schema {schema}")
        try:
            yield f"{server}?options=-csearch_path%3D{schema}"
        finally:
            connection.execute(f"drop schema {schema} cascade")


@contextmanager
def create_client(database, **settings):
    warnings.simplefilter("ignore")
    with ThreadingHTTPServer(("127.0.0.1", 0), EmbeddingsHandler) as server, create_store(database) as store:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield shim.OpenAI(base_url=url, api_key="k", store=store, profile={"hosted_tools": []}, **settings)
        finally:
            server.shutdown()


def index_documents(client, documents):
    """Uploads each (name, text) as a file and waits until all are indexed. Returns the vector store's id."""
    vector_store_id = client.vector_stores.create(name="bench").id
    ids = [
        client.files.create(file=(f"{name}.txt", text.encode()), purpose="assistants").id for name, text in documents
    ]
    for start in range(0, len(ids), FILES_PER_BATCH):
        batch = client.vector_stores.file_batches.create_and_poll(
            vector_store_id=vector_store_id, file_ids=ids[start : start + FILES_PER_BATCH], poll_interval_ms=100
        )
        assert batch.file_counts.completed == batch.file_counts.total, batch
    return vector_store_id


def compute_ndcg(client, vector_store_id, queries):
    """Returns the mean nDCG@10. A document's rank is that of its best chunk."""

    def score_query(query):
        results = client.vector_stores.search(vector_store_id, query=query["text"], max_num_results=20).data
        names = list(dict.fromkeys(result.filename.removesuffix(".txt") for result in results))[:10]
        dcg = sum(1 / math.log2(rank + 2) for rank, name in enumerate(names) if name in query["relevant"])
        return dcg / sum(1 / math.log2(rank + 2) for rank in range(min(len(set(query["relevant"])), 10)))

    return statistics.mean(map(score_query, queries))


def measure_ranking(database, **settings):
    for name, min_score in MIN_NDCG.items():
        with create_client(database, **settings) as client:
            start = time.perf_counter()
            vector_store_id = index_documents(client, load_dataset(name)["documents"].items())
            seconds, score = (
                time.perf_counter() - start,
                compute_ndcg(client, vector_store_id, load_dataset(name)["queries"]),
            )
        case = ", ".join([name, database, *settings.values()])
        verdict = "met" if score >= min_score else "**missed**"
        print(f"| nDCG@10 | {case} |  | {score:.4f} |  | at least {min_score} | {verdict} |", flush=True)
        if name == "scifact":
            report_result("Upload and index", case, "s", None, seconds, maximum=None if settings else 60)


def measure_fused(database):
    measure_ranking(database, embedding_model=MODEL)


def profile_indexing(database, copy_count):
    """Returns the seconds and peak megabytes to index `copy_count` copies of SciFact in one vector store."""
    documents, process, peak, done = load_dataset("scifact")["documents"], psutil.Process(), 0, threading.Event()

    def track_peak_memory():
        nonlocal peak
        while not done.wait(0.05):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=track_peak_memory, daemon=True).start()
    with create_client(database) as client:
        start = time.perf_counter()
        index_documents(client, (document for _ in range(copy_count) for document in documents.items()))
        seconds = time.perf_counter() - start
        done.set()
    return seconds, peak / 1e6


def measure_growth(database):
    costs = []
    for copy_count in (1, 10):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            costs.append(executor.submit(profile_indexing, database, copy_count).result())
    for title, unit, once, tenfold in zip(("Upload and index", "Memory"), ("s", "MB"), *costs, strict=True):
        report_result(title, f"ten times SciFact, against once, {database}", unit, once, tenfold, max_ratio=10)


def measure_large_store(database):
    abstracts = list(load_dataset("scifact")["documents"].values())
    texts = (
        "\n\n".join(abstracts[(file * 16 + n) % len(abstracts)] for n in range(16)) for file in range(LARGE_FILE_COUNT)
    )
    with create_client(database) as client:
        vector_store_id, times = index_documents(client, enumerate(texts)), []
        for query in load_dataset("scifact")["queries"]:
            start = time.perf_counter()
            assert client.vector_stores.search(vector_store_id, query=query["text"], max_num_results=20).data
            times.append((time.perf_counter() - start) * 1000)
    for statistic, value in (
        ("median", statistics.median(times)),
        ("95th percentile", statistics.quantiles(times, n=20)[-1]),
    ):
        report_result("Search", f"over 100,000 chunks, {statistic}, {database}", "ms", None, value, maximum=100)


if __name__ == "__main__":
    if not DATASET_DIRECTORY.is_dir():
        print(f"Skipped file search: the datasets are not in {DATASET_DIRECTORY}.")
        sys.exit()
    databases = ["SQLite", "PostgreSQL"] if os.environ.get("TEST_POSTGRES_URL") else ["SQLite"]
    if len(databases) == 1:
        print("Skipped file search on PostgreSQL: TEST_POSTGRES_URL is not set.")
    for benchmark in (measure_ranking, measure_fused, measure_growth, measure_large_store):
        if benchmark.__name__.removeprefix("measure_") in (sys.argv[1:] or ("ranking", "growth", "large_store")):
            for database in databases:
                benchmark(database)
