"""The search index: BM25 scores, embeddings, isolation, and removal of files."""

import math
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shim.engine.files.search import Embedding, rank_chunks
from shim.search.ranking import count_terms
from shim.store import search_index
from shim.store.database import Database, open_database
from shim.store.repository import open_repository
from shim.store.search_index import SLOTS_PER_SEGMENT
from tests.support.sql import execute_sql

TABLES = ("shim_search_segments", "shim_search_chunks", "shim_search_postings", "shim_search_vectors")


@dataclass
class Index:
    """One vector store, with the `ToolCallContext` attributes that `rank_chunks` uses."""

    database: Database
    tenant: str = ""
    vector_store_id: str = "vs_1"

    def run_in_transaction(self, function, *arguments):
        with open_repository(self.database, self.tenant, write=True) as repository:
            return function(repository, self.vector_store_id, *arguments)

    def add_file(self, file_id, *texts, first=0, embeddings=None, publish=True):
        self.run_in_transaction(
            search_index.add_chunks, file_id, first, [(text, count_terms(text)) for text in texts], embeddings
        )
        if publish:
            self.run_in_transaction(search_index.publish_file, file_id)

    def search(self, query, limit=20, **options):
        return rank_chunks(self, [self.vector_store_id], query, limit, **options)

    def search_file_ids(self, query, **options):
        return [match.file_id for match in self.search(query, **options)]


@pytest.fixture
def index(store_url):
    return Index(open_database(store_url))


def test_each_language_is_found(index):
    texts = {
        "refunded": "Refunds take a week.",
        "CAFE": "Un café, s'il vous plaît.",
        "怎么退款": "退款将在三十天内完成。",
        "猫": "我家的猫很可爱。",
        "パスワード": "ﾊﾟｽﾜｰﾄﾞを忘れました。",
        "배송": "배송은 사흘 걸립니다.",
        "คืนเงิน": "เราจะคืนเงินภายในสามวัน",
        "किताब": "यह किताब अच्छी है",
        "x200": "型号X200已停产",
        "the who": "The Who",
    }
    for query, text in texts.items():
        index.add_file(query, text)
    assert {query: index.search_file_ids(query) for query in texts} == {query: [query] for query in texts}
    assert index.search_file_ids("") == index.search_file_ids("'; -- %\0\ud800") == []


def test_score_reflects_the_fraction_of_matched_terms(index):
    index.add_file("a", "Refunds for shoes take a week.")
    assert index.search("What is the refund for shoes?")[0].score == pytest.approx(0.9)
    assert index.search("shoes, hats, coats, socks and gloves")[0].score < 0.5


def test_unpublished_file_does_not_affect_results(index):
    index.add_file("a", "red shoes", "blue hats")
    before = index.search("red hats")
    index.add_file("b", "red red", embeddings=[Embedding("m", [1])], publish=False)
    assert index.search("red hats") == index.search("red hats", query_embedding=Embedding("m", [1])) == before
    index.run_in_transaction(search_index.publish_file, "b")
    assert "b" in index.search_file_ids("red hats")


def test_vector_stores_tenants_and_files_are_isolated(index):
    other_vector_store, other_tenant = replace(index, vector_store_id="vs_2"), replace(index, tenant="other")
    for item in (index, other_vector_store, other_tenant):
        item.add_file("a", "red shoes")
    index.add_file("b", "red hats")
    assert index.search_file_ids("red", file_ids=["b"]) == ["b"]
    assert index.search_file_ids("red", file_ids=[]) == []
    matches = rank_chunks(index, ["vs_2", "vs_1", "vs_2", "vs_none"], "shoes", 9)
    assert [(match.vector_store_id, match.score) for match in matches] == [
        ("vs_2", matches[0].score),
        ("vs_1", matches[0].score),
    ]
    other_tenant.run_in_transaction(search_index.remove_file, "a")
    while other_vector_store.run_in_transaction(search_index.delete_newest_segment):
        pass
    assert [item.search_file_ids("red") for item in (index, other_vector_store, other_tenant)] == [["a", "b"], [], []]


def test_only_embeddings_of_the_same_model_affect_scores(index):
    index.add_file("words", "money back")
    index.add_file("both", "money back", embeddings=[Embedding("m", [3, 1])])
    index.add_file("meaning", "hats", "refund", embeddings=[Embedding("m", [0, 0]), Embedding("m", [0.1, 0.05])])
    index.add_file("other model", "refund", embeddings=[Embedding("n", [1, 0])])
    index.add_file("other size", "refund", embeddings=[Embedding("m", [1, 0, 0])])
    assert index.search_file_ids("money back", query_embedding=Embedding("m", [1, 0])) == ["both", "words", "meaning"]


def test_batches_may_cross_segments(index, store_url):
    texts = [f"common w{number}" for number in range(SLOTS_PER_SEGMENT + 9)]
    vectors = [
        Embedding("m", [number == SLOTS_PER_SEGMENT + 1, number != SLOTS_PER_SEGMENT + 1])
        for number in range(len(texts))
    ]
    index.add_file("small", "common\0rare", embeddings=vectors[:1])
    index.add_file("large", *texts[:5], embeddings=vectors[:5], publish=False)
    index.add_file("large", *texts[5:], first=5, embeddings=vectors[5:])
    assert index.run_in_transaction(search_index.list_chunk_texts, "large") == texts
    assert [match.text for match in index.search(f"w7 w{SLOTS_PER_SEGMENT + 7}")] == [
        texts[7],
        texts[SLOTS_PER_SEGMENT + 7],
    ]
    assert [match.text for match in index.search("", query_embedding=Embedding("m", [1, 0]))] == [
        texts[SLOTS_PER_SEGMENT + 1]
    ]
    index.run_in_transaction(search_index.remove_file, "large")
    assert [match.text for match in index.search("common w7")] == ["common rare"]
    assert execute_sql(store_url, "select sum(length(data)) from shim_search_postings") == [(16,)]
    assert execute_sql(store_url, "select count(*) from shim_search_vectors") == [(1,)]
    assert [index.run_in_transaction(search_index.delete_newest_segment) for _ in range(2)] == [True, False]
    assert not any(execute_sql(store_url, f"select * from {table}") for table in TABLES)


def test_files_can_be_indexed_concurrently(index):
    index.add_file("first", "red")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: index.add_file(f"f{number}", f"w{number}"), range(12)))
    assert [index.search_file_ids(f"w{number}") for number in range(12)] == [[f"f{number}"] for number in range(12)]


@pytest.mark.sqlite
@pytest.mark.parametrize("other_chunk_count", [1, SLOTS_PER_SEGMENT])
def test_removed_text_is_erased_from_disk(index, tmp_path, other_chunk_count):
    index.add_file("secret", "zanzibar")
    index.add_file("kept", *["hats"] * other_chunk_count)
    markers = (b"zanzibar", search_index.pack_postings([*search_index.build_postings(0, {"zanzibar": 1})]))

    def find_markers_on_disk():
        return [any(marker in file.read_bytes() for file in tmp_path.glob("store.db*")) for marker in markers]

    assert find_markers_on_disk() == [True, True]
    index.run_in_transaction(search_index.remove_file, "secret")
    assert find_markers_on_disk() == [False, False]


def compute_expected_scores(chunks, query):
    average_length, total_weight, sums = sum(map(len, chunks)) / len(chunks), 0, [0] * len(chunks)
    for term in query:
        document_frequency = sum(term in chunk for chunk in chunks) or 1
        total_weight += (weight := math.log(1 + (len(chunks) - document_frequency + 0.5) / (document_frequency + 0.5)))
        for chunk_index, chunk in enumerate(chunks):
            count = chunk.count(term)
            sums[chunk_index] += weight * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(chunk) / average_length))
    return [1 - 0.1 ** (weighted_sum / total_weight) for weighted_sum in sums]


word_lists = st.lists(st.sampled_from(["red", "blue", "hat", "shoe", "sock"]), min_size=1, max_size=6)
file_states = st.sampled_from(["published", "published", "hidden", "removed"])


@settings(max_examples=25)
@given(st.lists(st.tuples(st.lists(word_lists, min_size=1, max_size=4), file_states), max_size=5), word_lists)
def test_scores_match_the_bm25_formula(index, monkeypatch, files, query):
    monkeypatch.setattr(search_index, "SLOTS_PER_SEGMENT", 4)
    index = replace(index, vector_store_id=uuid.uuid4().hex)
    for number, (chunks, state) in enumerate(files):
        index.add_file(f"f{number}", *map(" ".join, chunks), publish=state != "hidden")
        if state == "removed":
            index.run_in_transaction(search_index.remove_file, f"f{number}")
    published_chunks = [chunk for chunks, state in files if state == "published" for chunk in chunks]
    scores = compute_expected_scores(published_chunks, dict.fromkeys(query)) if published_chunks else []
    expected = {" ".join(chunk): score for chunk, score in zip(published_chunks, scores, strict=True) if score}
    matches = index.search(" ".join(query))
    assert {match.text: match.score for match in matches} == pytest.approx(expected)
    assert [match.score for match in matches] == pytest.approx(sorted(filter(None, scores), reverse=True))
    assert index.search(" ".join(query), limit=2) == matches[:2]
