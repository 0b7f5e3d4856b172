"""Ctrl-C and nested calls at each point of a call. A profile function simulates the signal, to select the point."""

import contextlib
import itertools
import os
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import sqlalchemy

import shim
from shim.store import database, postgres, sqlite, transactions
from tests.support.app import Chat
from tests.support.sql import create_store_engine

STORE_FILES = tuple(module.__file__ for module in (contextlib, database, postgres, sqlite, sqlite, transactions))
ALL_FILES = (*STORE_FILES, os.path.dirname(sqlalchemy.__file__), os.path.dirname(shim.__file__))
FILE_SETS = [pytest.param(STORE_FILES, id="ours"), pytest.param(ALL_FILES, id="everywhere", marks=pytest.mark.slow)]


class Interruption:
    """A call of `handler` at a point where Python runs signal handlers: a function's start, a C call's end."""

    def __init__(self, files, point, handler):
        self._files, self._points_left, self._handler = files, point, handler
        self.has_fired = False

    def run_call(self, call):
        profiler = (
            self._handle_profile_event
        )  # Python 3.11 may call a profiler that it has just dropped, so this keeps it alive.
        sys.setprofile(profiler)
        try:
            return call()
        finally:
            sys.setprofile(None)

    def _handle_profile_event(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(self._files):
            self._points_left -= 1
            if self._points_left == -1:
                self.has_fired = True
                self._handler()


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def assert_unlocked(store_url):
    """A function that asserts that another process could write and truncate the WAL without waiting."""
    if store_url.startswith("sqlite"):
        with contextlib.closing(sqlite3.connect(store_url.removeprefix("sqlite:///"), timeout=0)) as other:
            yield lambda: other.execute("pragma wal_checkpoint(truncate)").fetchall() == [(0, 0, 0)] or pytest.fail()
        return
    with create_store_engine(store_url).connect() as other:

        def lock_and_release():
            other.exec_driver_sql("set local lock_timeout = '5s'; lock table shim_threads, shim_entries")
            other.rollback()

        yield lock_and_release


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Some points are in finalizers.
@pytest.mark.parametrize("files", FILE_SETS)
def test_ctrl_c_leaves_no_lock_and_no_partial_write(sync_chat, assert_unlocked, files):
    retained_errors, acknowledged_ids = [], []  # A notebook keeps the traceback, and with it every frame.
    with ThreadPoolExecutor(1) as other_thread:
        for point in itertools.count():
            interruption = Interruption(files, point, raise_keyboard_interrupt)
            try:
                interruption.run_call(lambda: sync_chat.add_message("Cut"))
            except KeyboardInterrupt as error:
                retained_errors = [*retained_errors[-3:], error]
            assert_unlocked()
            acknowledged_ids.append(other_thread.submit(sync_chat.add_message, "Next").result(20).id)
            if not interruption.has_fired:
                break
    stored_ids = [message.id for message in sync_chat.messages.list(sync_chat.id, limit=100)]
    assert retained_errors and set(acknowledged_ids) <= set(stored_ids)
    with sync_chat.client._shim.database.transaction(write=False) as connection:
        assert connection.exec_driver_sql("select messages from shim_threads").scalar() == len(stored_ids)


def test_ctrl_c_in_a_statement_does_not_erase_a_store_in_memory(monkeypatch):
    chat = Chat(shim.OpenAI(api_key="k", store="sqlite://"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sqlalchemy.engine.default.DefaultDialect, "do_execute", lambda *_: raise_keyboard_interrupt())
        chat.add_message("Cut")
    assert chat.get_transcript() == ["Hello?"]


@pytest.mark.parametrize("outer", ["read", "write"])
@pytest.mark.parametrize("files", FILE_SETS)
def test_a_nested_call_loses_no_write(sync_chat, assert_unlocked, store_url, files, outer):
    acknowledged_ids, error_messages = {sync_chat.get_newest_message().id}, []

    def make_nested_calls():
        assert sync_chat.get_newest_message().id
        try:
            acknowledged_ids.add(sync_chat.add_message("Nested").id)
        except openai.InternalServerError as error:
            error_messages.append(error.message)

    call = sync_chat.get_newest_message if outer == "read" else lambda: sync_chat.add_message("Outer")
    # On PostgreSQL each rejected write waits for a lock timeout.
    for point in itertools.count(0, 3 if store_url.startswith("sqlite") else 17):
        interruption = Interruption(files, point, make_nested_calls)
        acknowledged_ids.add(interruption.run_call(call).id)
        if not interruption.has_fired:
            break
    assert_unlocked()
    assert {message.id for message in sync_chat.messages.list(sync_chat.id, limit=100)} == acknowledged_ids
    assert all("another write" in error_message or "lock timeout" in error_message for error_message in error_messages)
    assert outer == "write" or not error_messages
