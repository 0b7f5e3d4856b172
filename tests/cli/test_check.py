"""`shim check`."""

import json

import pytest

from shim.testing import HttpError
from tests.support.app import WEATHER_TOOL
from tests.support.commands import run_shim_command


class TestCheck:
    ASSISTANT_ID = "asst_" + "a" * 24

    @pytest.fixture(autouse=True)
    def backend_environment(self, backend, monkeypatch):
        monkeypatch.setenv("OPENAI_BASE_URL", backend.url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-check-key")
        models = [{"id": "gpt-6-luna"}, {"id": "soon", "shutdown_date": "2999-01-01"}]
        backend.on("GET", "/v1/models", lambda request: {"data": models})
        backend.on("GET", r"/v1/vector_stores/vs_(completed|expired)", lambda request, status: {"status": status})

    def run_check(self, *arguments):
        status, output = run_shim_command("check", "--json", *arguments)
        report = json.loads(output)
        assert report["ok"] == (status == 0)
        return status, [(finding["status"], finding["detail"]) for finding in report["findings"][2:]]

    @pytest.mark.parametrize(
        ("assistant", "status", "detail"),
        [
            ({"model": "gpt-6-luna"}, "ok", "no known retirement date"),
            ({"model": "soon"}, "warning", "retires on 2999-01-01"),
            ({"model": "gpt-4"}, "problem", "was retired on 2026-10-23"),
            ({"model": "typo"}, "problem", "not among the backend's models"),
            *(
                (
                    {"model": "soon", "tool_resources": {"file_search": {"vector_store_ids": [f"vs_{state}"]}}},
                    status,
                    detail,
                )
                for state, status, detail in [
                    ("completed", "ok", "is completed"),
                    ("expired", "problem", "is expired"),
                    ("x", "problem", "404"),
                ]
            ),
        ],
    )
    def test_model_and_vector_store_findings(self, sync_client, backend, assistant, status, detail):
        sync_client.beta.assistants.create(**assistant)
        exit_status, findings = self.run_check()
        assert (exit_status, findings[-1][0]) == (int(status == "problem"), status) and detail in findings[-1][1]
        assert {request.method for request in backend.requests} == {"GET"}

    def test_printed_toml_fixes_the_reported_problems(self, sync_client, tmp_path):
        for model in ("gpt-4", "gpt-4", "o1"):
            sync_client.beta.assistants.create(model=model)
        (tmp_path / "src/node_modules").mkdir(parents=True)
        (tmp_path / "src/.env").write_text(f"# Ours\nASSISTANT={self.ASSISTANT_ID}\nasst_id=1")
        (tmp_path / "src/node_modules/x.js").write_text("asst_" + "b" * 24)
        status, output = run_shim_command("check", "src")
        assert status == 1 and "Used in src/.env, line 2" in output
        (tmp_path / "shim.toml").write_text(output.partition("Add to shim.toml:")[2])
        status, findings = self.run_check("src")
        assert (status, findings[-1]) == (0, ("ok", "Assistant ids in src: 1, all known."))

    @pytest.mark.parametrize(
        ("models", "expected_warning"),
        [
            ([{"id": "m"}, {"name": "other"}, "other", {"id": None}], "Ignored 3 of 4 entries in /models"),
            ({"m": {}}, "'data' in its /models response is not an array"),
            ([{"id": "m", "shutdown_date": "next year"}], "invalid 'shutdown_date': 'next year'"),
            ([{"id": "m", "shutdown_date": 1e30}], "invalid 'shutdown_date': 1e+30"),
        ],
    )
    def test_malformed_model_list_is_a_warning(self, sync_client, backend, models, expected_warning):
        backend.on("GET", "/v1/models", lambda request: {"data": models})
        sync_client.beta.assistants.create(model="m")
        status, output = run_shim_command("check", "--json")
        (warning,) = (finding for finding in json.loads(output)["findings"] if finding["status"] == "warning")
        assert status == 0 and expected_warning in warning["detail"]

    def test_help_says_that_live_runs_each_assistant(self):
        assert "Run each assistant once, with its instructions and tools" in run_shim_command("check", "--help")[1]

    def test_tokens_are_spent_only_with_live(self, sync_client, backend):
        for _ in range(2):
            sync_client.beta.assistants.create(model="gpt-6-luna")
        backend.reply(HttpError(429, "No quota.", type="insufficient_quota"))
        assert self.run_check()[0] == 0
        status, findings = self.run_check("--live")
        assert status == 1 and "No quota." in findings[-1][1]
        assert [request.method for request in backend.requests].count("POST") == 1

    @pytest.mark.parametrize(
        ("response_text", "status", "detail"), [("{}", "ok", "answered"), ("OK.", "problem", "be JSON")]
    )
    def test_live_sends_the_assistants_real_request_and_stores_nothing(
        self, sync_client, backend, response_text, status, detail
    ):
        options = {"instructions": "Use JSON.", "response_format": {"type": "json_object"}, "temperature": 0.2}
        sync_client.beta.assistants.create(
            model="gpt-6-luna", tools=[WEATHER_TOOL, {"type": "code_interpreter"}], **options
        )
        before = run_shim_command("export", "-")
        backend.reply(response_text)
        actual_status, actual_detail = self.run_check("--live")[1][-1]
        assert actual_status == status and detail in actual_detail
        body = backend.requests[-1].body
        assert [tool["type"] for tool in body["tools"]] == ["function", "code_interpreter"]
        assert (body["instructions"], body["temperature"]) == ("Use JSON.", 0.2)
        assert body["text"] == {"format": {"type": "json_object"}}
        assert run_shim_command("export", "-") == before

    @pytest.mark.parametrize(
        ("profile", "model", "detail", "fix"),
        [
            ("openai", "gpt-3.5-turbo", "was retired on 2026-10-23", '{ model = "gpt-6-luna"'),
            ("azure", "gpt-5-mini", "on 2027-02-09", '"gpt-5.6-terra"  # Deploy it first'),
            ("model-studio", "qwen-turbo", "was retired on 2026-10-10", '{ model = "qwen3.7-flash"'),
            ("ollama", "gpt-4", "not among the backend's models", '"gpt-6-luna"  # Or "soon".'),
        ],
    )
    def test_retirement_dates_and_advice_depend_on_the_profile(
        self, sync_client, monkeypatch, profile, model, detail, fix
    ):
        monkeypatch.setenv("SHIM_PROFILE", profile)
        sync_client.beta.assistants.create(model=model)
        finding = json.loads(run_shim_command("check", "--json")[1])["findings"][-1]
        assert detail in finding["detail"] and f'"{model}" = {fix}' in finding["fix"]

    def test_unsupported_tool_is_a_problem(self, sync_client, backend):
        backend.on("GET", "/v1/models", lambda request: {"data": [{"id": "smol", "owned_by": "llamacpp"}]})
        sync_client.beta.assistants.create(model="gpt-4", tools=[{"type": "code_interpreter"}])
        assert [status for status, _ in self.run_check()[1]] == ["ok", "ok", "problem"]

    @pytest.mark.parametrize(
        ("variable", "value", "cause"),
        [
            ("SHIM_RUN_EXPIRY", "soon", "Bad value for 'SHIM_RUN_EXPIRY'"),
            ("SHIM_STORE", "sqlite:////dev/null/store.db", "cannot be used"),
            ("SHIM_BACKEND_KEY", "sk-wrong-key", "Incorrect key [redacted]"),
        ],
    )
    def test_invalid_settings_store_or_key_is_reported(self, backend, monkeypatch, variable, value, cause):
        backend.on("GET", "/v1/models", lambda request: HttpError(401, "Incorrect key sk-wrong-key"))
        monkeypatch.setenv(variable, value)
        status, output = run_shim_command("check")
        assert status == 1 and cause in output
