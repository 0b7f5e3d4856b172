CREATE TABLE shim_accounts (
    fingerprint text NOT NULL,
    account text NOT NULL,
    host text NOT NULL,
    confirmed_at bigint NOT NULL
);
CREATE TABLE shim_assistants (
    seq bigint NOT NULL,
    tenant text NOT NULL,
    id text NOT NULL,
    doc text,
    owner text,
    is_placeholder boolean,
    created_at double precision
);
CREATE SEQUENCE shim_assistants_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE shim_assistants_seq_seq OWNED BY shim_assistants.seq;
CREATE TABLE shim_compared_turns (
    seq bigint NOT NULL,
    tenant text NOT NULL,
    comparison_id text NOT NULL,
    thread_id text NOT NULL,
    difference text NOT NULL,
    doc text NOT NULL
);
CREATE SEQUENCE shim_compared_turns_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE shim_compared_turns_seq_seq OWNED BY shim_compared_turns.seq;
CREATE TABLE shim_entries (
    seq bigint NOT NULL,
    tenant text NOT NULL,
    id text NOT NULL,
    doc text,
    thread_id text NOT NULL,
    run_id text,
    kind text NOT NULL,
    trace text,
    app_key text
);
CREATE SEQUENCE shim_entries_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE shim_entries_seq_seq OWNED BY shim_entries.seq;
CREATE TABLE shim_file_batches (
    seq bigint NOT NULL,
    tenant text NOT NULL,
    id text NOT NULL,
    doc text,
    store_id text NOT NULL
);
CREATE SEQUENCE shim_file_batches_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE shim_file_batches_seq_seq OWNED BY shim_file_batches.seq;
CREATE TABLE shim_file_chunks (
    file_id text NOT NULL,
    tenant text NOT NULL,
    number integer NOT NULL,
    thread_id text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE shim_files (
    seq bigint NOT NULL,
    tenant text NOT NULL,
    id text NOT NULL,
    doc text,
    thread_id text NOT NULL,
    owner text,
    purpose text,
    expires_at double precision
);
CREATE SEQUENCE shim_files_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE shim_files_seq_seq OWNED BY shim_files.seq;
CREATE TABLE shim_grants (
    id text NOT NULL,
    tenant text NOT NULL
);
CREATE TABLE shim_migrations (
    version integer NOT NULL
);
CREATE TABLE shim_old_lists (
    tenant text NOT NULL,
    address text NOT NULL,
    owner text NOT NULL,
    fetched_at double precision NOT NULL,
    ids text NOT NULL
);
CREATE TABLE shim_outcomes (
    tenant text NOT NULL,
    run_id text NOT NULL,
    side text NOT NULL,
    created_at double precision NOT NULL,
    status text NOT NULL,
    fell_back boolean NOT NULL,
    first_output_seconds double precision,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    remote_thread_id text,
    cached_tokens bigint,
    reasoning_tokens bigint,
    model text,
    assistant_id text
);
CREATE TABLE shim_pending_calls (
    seq bigint NOT NULL,
    tenant text NOT NULL,
    address text NOT NULL,
    owner text,
    collection text NOT NULL,
    object_id text NOT NULL,
    method text NOT NULL,
    path text NOT NULL,
    content bytea NOT NULL,
    claimed_until double precision NOT NULL
);
CREATE SEQUENCE shim_pending_calls_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE shim_pending_calls_seq_seq OWNED BY shim_pending_calls.seq;
CREATE TABLE shim_runs (
    seq bigint NOT NULL,
    tenant text NOT NULL,
    id text NOT NULL,
    doc text,
    thread_id text NOT NULL,
    worker text,
    lease_until double precision NOT NULL,
    streamed boolean NOT NULL,
    cancelling boolean NOT NULL,
    draft text
);
CREATE SEQUENCE shim_runs_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE shim_runs_seq_seq OWNED BY shim_runs.seq;
CREATE TABLE shim_search_chunks (
    segment bigint NOT NULL,
    slot integer NOT NULL,
    tenant text NOT NULL,
    store_id text NOT NULL,
    file_id text NOT NULL,
    number integer NOT NULL,
    text text NOT NULL
);
CREATE TABLE shim_search_postings (
    segment bigint NOT NULL,
    bucket integer NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE shim_search_segments (
    id bigint NOT NULL,
    tenant text NOT NULL,
    store_id text NOT NULL,
    slots bytea NOT NULL
);
CREATE SEQUENCE shim_search_segments_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE shim_search_segments_id_seq OWNED BY shim_search_segments.id;
CREATE TABLE shim_search_vectors (
    segment bigint NOT NULL,
    first_slot integer NOT NULL,
    count integer NOT NULL,
    model text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE shim_threads (
    seq bigint NOT NULL,
    tenant text NOT NULL,
    id text NOT NULL,
    doc text,
    messages integer NOT NULL,
    owner text,
    created_at double precision,
    remote_id text
);
CREATE SEQUENCE shim_threads_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE shim_threads_seq_seq OWNED BY shim_threads.seq;
CREATE TABLE shim_vector_store_files (
    seq bigint NOT NULL,
    tenant text NOT NULL,
    id text NOT NULL,
    doc text,
    store_id text NOT NULL,
    batch_id text,
    status text,
    usage_bytes bigint NOT NULL,
    worker text,
    lease_until double precision,
    attempts integer NOT NULL
);
CREATE SEQUENCE shim_vector_store_files_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE shim_vector_store_files_seq_seq OWNED BY shim_vector_store_files.seq;
CREATE TABLE shim_vector_stores (
    seq bigint NOT NULL,
    tenant text NOT NULL,
    id text NOT NULL,
    doc text,
    owner text
);
CREATE SEQUENCE shim_vector_stores_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE shim_vector_stores_seq_seq OWNED BY shim_vector_stores.seq;
CREATE TABLE shim_version (
    version integer NOT NULL
);
ALTER TABLE ONLY shim_assistants ALTER COLUMN seq SET DEFAULT nextval('shim_assistants_seq_seq'::regclass);
ALTER TABLE ONLY shim_compared_turns ALTER COLUMN seq SET DEFAULT nextval('shim_compared_turns_seq_seq'::regclass);
ALTER TABLE ONLY shim_entries ALTER COLUMN seq SET DEFAULT nextval('shim_entries_seq_seq'::regclass);
ALTER TABLE ONLY shim_file_batches ALTER COLUMN seq SET DEFAULT nextval('shim_file_batches_seq_seq'::regclass);
ALTER TABLE ONLY shim_files ALTER COLUMN seq SET DEFAULT nextval('shim_files_seq_seq'::regclass);
ALTER TABLE ONLY shim_pending_calls ALTER COLUMN seq SET DEFAULT nextval('shim_pending_calls_seq_seq'::regclass);
ALTER TABLE ONLY shim_runs ALTER COLUMN seq SET DEFAULT nextval('shim_runs_seq_seq'::regclass);
ALTER TABLE ONLY shim_search_segments ALTER COLUMN id SET DEFAULT nextval('shim_search_segments_id_seq'::regclass);
ALTER TABLE ONLY shim_threads ALTER COLUMN seq SET DEFAULT nextval('shim_threads_seq_seq'::regclass);
ALTER TABLE ONLY shim_vector_store_files ALTER COLUMN seq SET DEFAULT nextval('shim_vector_store_files_seq_seq'::regclass);
ALTER TABLE ONLY shim_vector_stores ALTER COLUMN seq SET DEFAULT nextval('shim_vector_stores_seq_seq'::regclass);
INSERT INTO shim_accounts VALUES ('aaad672130e8b973', '736ab8bb7091e6e5', 'a5134551e344dc4d', 1799458520);
INSERT INTO shim_assistants VALUES (1, '', 'asst_JGPDhNCvLBFzqFjstwvKEfg0', '{"model":"test-model","instructions":"Be brief.","tools":[{"type":"function","function":{"name":"get_weather","description":"Get the current weather in a city","parameters":{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]},"strict":false}}],"id":"asst_JGPDhNCvLBFzqFjstwvKEfg0","created_at":1799458519.6765206,"metadata":{"a":"b"}}', 'aaad672130e8b973', false, 1799458519.6765206);
INSERT INTO shim_assistants VALUES (2, '', 'asst_rZaql4COeumvhMA5dfo0aUR1', '{"model":"test-model","tools":[{"type":"code_interpreter"}],"id":"asst_rZaql4COeumvhMA5dfo0aUR1","created_at":1799458522.1427038}', 'aaad672130e8b973', false, 1799458522.1427038);
INSERT INTO shim_assistants VALUES (3, '', 'asst_tKrUNrJRK1Lr2vLvPRK6G3Xd', '{"model":"test-model","tools":[{"type":"file_search","file_search":{"ranking_options":{"ranker":"default_2024_08_21","score_threshold":0.0}}}],"tool_resources":{"file_search":{"vector_store_ids":["vs_shimOR3kr97tSTZBCWY6XNdfGG68"]}},"id":"asst_tKrUNrJRK1Lr2vLvPRK6G3Xd","created_at":1799458523.568085,"store_places":{"vs_shimOR3kr97tSTZBCWY6XNdfGG68":"5c4dba4b45cb38f5"}}', 'aaad672130e8b973', false, 1799458523.568085);
INSERT INTO shim_assistants VALUES (4, '', 'asst_old0', '{"model":"gpt-4o","id":"asst_old0","created_at":1799458524,"name":"Rescued","fetched_digest":"9248da332586df07","backup_of":"legacy"}', '9ed00b4993f224b7', false, 1799458524);
INSERT INTO shim_entries VALUES (1, '', 'msg_bwhOwfyQxz3alswrkEW2emVd', '{"id":"msg_bwhOwfyQxz3alswrkEW2emVd","thread_id":"thread_6xSHK4WtwiWUDEDBkaDe90wz","created_at":1799458520.0087578,"role":"user","content":[{"type":"text","text":{"value":"Weather in Köln? 天气","annotations":[]}}]}', 'thread_6xSHK4WtwiWUDEDBkaDe90wz', NULL, 'message', NULL, NULL);
INSERT INTO shim_entries VALUES (3, '', 'step_vAZp36PhyGV2Np3qaumzTOTY', '{"id":"step_vAZp36PhyGV2Np3qaumzTOTY","thread_id":"thread_6xSHK4WtwiWUDEDBkaDe90wz","run_id":"run_ZCkq4tYP8zz3waES2AtNzFQu","assistant_id":"asst_JGPDhNCvLBFzqFjstwvKEfg0","created_at":1799458520.3341985,"expires_at":1799459120.0424736,"status":"completed","ended_at":1799458520.4391844,"calls":[{"id":"call_2c1c0b2d6890061d5bc90ac1","name":"get_weather","arguments":"{\"city\": \"K\\u00f6ln\"}","output":"sunny","native":{"origin":"http://127.0.0.1:46279/v1 test-model","lead":[{"id":"rs_66e13546c50cde6633f64c63","type":"reasoning","summary":[],"encrypted_content":"sealed_1f838840e3cb59cf8e145a0f"}],"item":{"id":"fc_805592d17d848de5b06fac46","call_id":"call_2c1c0b2d6890061d5bc90ac1"}}}],"usage":{"input":25,"output":6}}', 'thread_6xSHK4WtwiWUDEDBkaDe90wz', 'run_ZCkq4tYP8zz3waES2AtNzFQu', 'tool_calls', NULL, NULL);
INSERT INTO shim_entries VALUES (5, '', 'msg_tpDYOuFWh4cOIkLrsTMkX1Uv', '{"id":"msg_tpDYOuFWh4cOIkLrsTMkX1Uv","thread_id":"thread_6xSHK4WtwiWUDEDBkaDe90wz","created_at":1799458520.552027,"role":"assistant","content":[{"type":"text","text":{"value":"Sunny.","annotations":[]}}],"ended_at":1799458520.6142926,"assistant_id":"asst_JGPDhNCvLBFzqFjstwvKEfg0","run_id":"run_ZCkq4tYP8zz3waES2AtNzFQu","native":{"origin":"http://127.0.0.1:46279/v1 test-model","lead":[],"item":{"id":"msg_21843977efd521d46ef03699"}}}', 'thread_6xSHK4WtwiWUDEDBkaDe90wz', 'run_ZCkq4tYP8zz3waES2AtNzFQu', 'message', NULL, NULL);
INSERT INTO shim_entries VALUES (4, '', 'step_XsODWhQySR4ceT7clp4UEzCp', '{"id":"step_XsODWhQySR4ceT7clp4UEzCp","thread_id":"thread_6xSHK4WtwiWUDEDBkaDe90wz","run_id":"run_ZCkq4tYP8zz3waES2AtNzFQu","assistant_id":"asst_JGPDhNCvLBFzqFjstwvKEfg0","created_at":1799458520.552027,"expires_at":1799459120.0424736,"status":"completed","ended_at":1799458520.6142926,"message_id":"msg_tpDYOuFWh4cOIkLrsTMkX1Uv","usage":{"input":125,"output":1}}', 'thread_6xSHK4WtwiWUDEDBkaDe90wz', 'run_ZCkq4tYP8zz3waES2AtNzFQu', 'message_creation', NULL, NULL);
INSERT INTO shim_entries VALUES (6, '', 'msg_bQONxPbWaFH772tmaZtBdHWc', NULL, 'thread_6xSHK4WtwiWUDEDBkaDe90wz', NULL, 'message', '1799458520:42e3', NULL);
INSERT INTO shim_entries VALUES (7, '', 'msg_zrkT2r4LFraUJwXpspkMd0ya', '{"id":"msg_zrkT2r4LFraUJwXpspkMd0ya","thread_id":"thread_6xSHK4WtwiWUDEDBkaDe90wz","created_at":1799458521.031167,"role":"user","content":[{"type":"text","text":{"value":"Rejected.","annotations":[]}}]}', 'thread_6xSHK4WtwiWUDEDBkaDe90wz', NULL, 'message', NULL, NULL);
INSERT INTO shim_entries VALUES (8, '', 'msg_QUDTkVpY0A7PAE1u6dUVKysz', '{"id":"msg_QUDTkVpY0A7PAE1u6dUVKysz","thread_id":"thread_6xSHK4WtwiWUDEDBkaDe90wz","created_at":1799458521.0748336,"role":"assistant","content":[{"type":"text","text":{"value":"Noted.","annotations":[]}}]}', 'thread_6xSHK4WtwiWUDEDBkaDe90wz', NULL, 'message', NULL, NULL);
INSERT INTO shim_entries VALUES (9, '', 'msg_HG57pm896laoWQAhFikrTqkV', '{"id":"msg_HG57pm896laoWQAhFikrTqkV","thread_id":"thread_6xSHK4WtwiWUDEDBkaDe90wz","created_at":1799458521.1208732,"role":"user","content":[{"type":"text","text":{"value":"And tomorrow?","annotations":[]}}]}', 'thread_6xSHK4WtwiWUDEDBkaDe90wz', NULL, 'message', NULL, NULL);
INSERT INTO shim_entries VALUES (11, '', 'msg_El3VHLV8jz1TfwReMxfRk414', '{"id":"msg_El3VHLV8jz1TfwReMxfRk414","thread_id":"thread_6xSHK4WtwiWUDEDBkaDe90wz","created_at":1799458522.028577,"role":"assistant","content":[{"type":"text","text":{"value":"Rain.","annotations":[]}}],"ended_at":1799458522.0581424,"assistant_id":"asst_JGPDhNCvLBFzqFjstwvKEfg0","run_id":"run_djX6MhpnIunmRBjmMhDoTsTI","native":{"origin":"http://127.0.0.1:46279/v1 test-model","lead":[],"item":{"id":"msg_d62859c781d69bd467dcc331"}}}', 'thread_6xSHK4WtwiWUDEDBkaDe90wz', 'run_djX6MhpnIunmRBjmMhDoTsTI', 'message', NULL, NULL);
INSERT INTO shim_entries VALUES (10, '', 'step_gJm94K5Ubod0cUcHHX0U2LK1', '{"id":"step_gJm94K5Ubod0cUcHHX0U2LK1","thread_id":"thread_6xSHK4WtwiWUDEDBkaDe90wz","run_id":"run_djX6MhpnIunmRBjmMhDoTsTI","assistant_id":"asst_JGPDhNCvLBFzqFjstwvKEfg0","created_at":1799458522.028577,"expires_at":1799459121.1574848,"status":"completed","ended_at":1799458522.0581424,"message_id":"msg_El3VHLV8jz1TfwReMxfRk414","usage":{"input":173,"output":1}}', 'thread_6xSHK4WtwiWUDEDBkaDe90wz', 'run_djX6MhpnIunmRBjmMhDoTsTI', 'message_creation', NULL, NULL);
INSERT INTO shim_entries VALUES (12, '', 'msg_yh7Q33l2bIhci2QZZfgPKo4y', '{"id":"msg_yh7Q33l2bIhci2QZZfgPKo4y","thread_id":"thread_1lWClqW5E2LUZcAL18swK2pU","created_at":1799458522.2422657,"role":"user","content":[{"type":"text","text":{"value":"Draw it.","annotations":[]}}]}', 'thread_1lWClqW5E2LUZcAL18swK2pU', NULL, 'message', NULL, NULL);
INSERT INTO shim_entries VALUES (13, '', 'step_TWi7Tok6xHDeaSzW8g6s8CUH', '{"id":"step_TWi7Tok6xHDeaSzW8g6s8CUH","thread_id":"thread_1lWClqW5E2LUZcAL18swK2pU","run_id":"run_96e6aSDkSDylCgyiEFp5XPiS","assistant_id":"asst_rZaql4COeumvhMA5dfo0aUR1","created_at":1799458522.3903553,"expires_at":1799459122.2939608,"status":"completed","ended_at":1799458522.424303,"calls":[{"id":"call_lYwJiNobYoCwT3fPbTgHakp0","type":"code_interpreter","arguments":"print(42)","results":[{"type":"logs","logs":"42"},{"type":"image","image":{"file_id":"file-shimcI0HoLDYNpCQCljMPUea2j19"}}],"native":{"origin":"http://127.0.0.1:46279/v1 test-model","lead":[],"item":{"id":"item_6f93a1791c7f000bdcca3e3a","container_id":"cntr_1"}}}]}', 'thread_1lWClqW5E2LUZcAL18swK2pU', 'run_96e6aSDkSDylCgyiEFp5XPiS', 'tool_calls', NULL, NULL);
INSERT INTO shim_entries VALUES (15, '', 'msg_mqaG8wQXc6pivVGwRq7Mj5x8', '{"id":"msg_mqaG8wQXc6pivVGwRq7Mj5x8","thread_id":"thread_1lWClqW5E2LUZcAL18swK2pU","created_at":1799458522.4497123,"role":"assistant","content":[{"type":"image_file","image_file":{"file_id":"file-shimcI0HoLDYNpCQCljMPUea2j19"}},{"type":"text","text":{"value":"A chart.","annotations":[]}}],"ended_at":1799458522.4831755,"assistant_id":"asst_rZaql4COeumvhMA5dfo0aUR1","run_id":"run_96e6aSDkSDylCgyiEFp5XPiS","native":{"origin":"http://127.0.0.1:46279/v1 test-model","lead":[],"item":{"id":"msg_37e83d47701d900a78563266"}}}', 'thread_1lWClqW5E2LUZcAL18swK2pU', 'run_96e6aSDkSDylCgyiEFp5XPiS', 'message', NULL, NULL);
INSERT INTO shim_entries VALUES (14, '', 'step_7mHSoLXpzImkV98Yk7lN5cjT', '{"id":"step_7mHSoLXpzImkV98Yk7lN5cjT","thread_id":"thread_1lWClqW5E2LUZcAL18swK2pU","run_id":"run_96e6aSDkSDylCgyiEFp5XPiS","assistant_id":"asst_rZaql4COeumvhMA5dfo0aUR1","created_at":1799458522.4497123,"expires_at":1799459122.2939608,"status":"completed","ended_at":1799458522.4831755,"message_id":"msg_mqaG8wQXc6pivVGwRq7Mj5x8","usage":{"input":17,"output":2}}', 'thread_1lWClqW5E2LUZcAL18swK2pU', 'run_96e6aSDkSDylCgyiEFp5XPiS', 'message_creation', NULL, NULL);
INSERT INTO shim_entries VALUES (16, '', 'msg_t5ESHqjZ9Reezhf1k4HG9HZf', '{"id":"msg_t5ESHqjZ9Reezhf1k4HG9HZf","thread_id":"thread_PNvr4e8VgkM7REUK950NW0sb","created_at":1799458523.6792538,"role":"user","content":[{"type":"text","text":{"value":"When are tacos?","annotations":[]}}],"attachments":[{"file_id":"file-shim-4fgZOo01UtrHGhXiYaL9Dte4","tools":[{"type":"file_search"}]}]}', 'thread_PNvr4e8VgkM7REUK950NW0sb', NULL, 'message', NULL, NULL);
INSERT INTO shim_entries VALUES (18, '', 'msg_WiwcndtnkGPNILm55K1c1H0Q', '{"id":"msg_WiwcndtnkGPNILm55K1c1H0Q","thread_id":"thread_PNvr4e8VgkM7REUK950NW0sb","created_at":1799458524.4510565,"role":"assistant","content":[{"type":"text","text":{"value":"Tuesday.","annotations":[]}}],"ended_at":1799458524.5215142,"assistant_id":"asst_tKrUNrJRK1Lr2vLvPRK6G3Xd","run_id":"run_fY7NNRy5TDmv3qvmWpEsiqS1","native":{"origin":"http://127.0.0.1:39521/v1 test-model","lead":[],"item":{"id":"msg_098b834da937218fe49a669f"}}}', 'thread_PNvr4e8VgkM7REUK950NW0sb', 'run_fY7NNRy5TDmv3qvmWpEsiqS1', 'message', NULL, NULL);
INSERT INTO shim_entries VALUES (19, '', 'msg_old2', '{"id":"msg_old2","thread_id":"thread_old1","created_at":1799458524,"role":"user","content":[{"type":"text","text":{"value":"Hello?","annotations":[]}}],"twins":{"thread_old1":"msg_old2"}}', 'thread_old1', NULL, 'message', NULL, NULL);
INSERT INTO shim_entries VALUES (20, '', 'msg_old3', '{"id":"msg_old3","thread_id":"thread_old1","created_at":1799458524,"role":"assistant","content":[{"type":"text","text":{"value":"Hi.","annotations":[]}}],"run_id":"run_1","twins":{"thread_old1":"msg_old3"}}', 'thread_old1', 'run_1', 'message', NULL, NULL);
INSERT INTO shim_entries VALUES (21, '', 'msg_old4', '{"id":"msg_old4","thread_id":"thread_old1","created_at":1799458524,"role":"assistant","content":[{"type":"text","text":{"value":"A chart.","annotations":[]}},{"type":"image_file","image_file":{"file_id":"assistant-chart"}}],"run_id":"run_1","twins":{"thread_old1":"msg_old4"}}', 'thread_old1', 'run_1', 'message', NULL, NULL);
INSERT INTO shim_entries VALUES (17, '', 'step_jn9ZSAqPNP7AaClBe0rjGP9w', '{"id":"step_jn9ZSAqPNP7AaClBe0rjGP9w","thread_id":"thread_PNvr4e8VgkM7REUK950NW0sb","run_id":"run_fY7NNRy5TDmv3qvmWpEsiqS1","assistant_id":"asst_tKrUNrJRK1Lr2vLvPRK6G3Xd","created_at":1799458524.4510565,"expires_at":1799459123.7201524,"status":"completed","ended_at":1799458524.5215142,"message_id":"msg_WiwcndtnkGPNILm55K1c1H0Q","usage":{"input":53,"output":1}}', 'thread_PNvr4e8VgkM7REUK950NW0sb', 'run_fY7NNRy5TDmv3qvmWpEsiqS1', 'message_creation', NULL, NULL);
INSERT INTO shim_file_batches VALUES (1, '', 'vsfb_shimKJzBs2hg3t72uosMKawIbxfW', '{"id":"vsfb_shimKJzBs2hg3t72uosMKawIbxfW","store_id":"vs_shimOR3kr97tSTZBCWY6XNdfGG68","created_at":1799458523.2431169}', 'vs_shimOR3kr97tSTZBCWY6XNdfGG68');
INSERT INTO shim_file_chunks VALUES ('file-shimcI0HoLDYNpCQCljMPUea2j19', '', 0, 'thread_1lWClqW5E2LUZcAL18swK2pU', '\x89504e470d0a1a0a2061206368617274');
INSERT INTO shim_file_chunks VALUES ('file-shim-4fgZOo01UtrHGhXiYaL9Dte4', '', 0, '', '\x5461636f732061726520736572766564206f6e20547565736461792e');
INSERT INTO shim_file_chunks VALUES ('assistant-chart', '', 0, 'thread_old1', '\x89504e470d0a1a0a2061206368617274');
INSERT INTO shim_files VALUES (1, '', 'file-shimcI0HoLDYNpCQCljMPUea2j19', '{"id":"file-shimcI0HoLDYNpCQCljMPUea2j19","thread_id":"thread_1lWClqW5E2LUZcAL18swK2pU","created_at":1799458522.405977,"filename":"image.png","size":16}', 'thread_1lWClqW5E2LUZcAL18swK2pU', NULL, NULL, NULL);
INSERT INTO shim_files VALUES (2, '', 'file-shim-4fgZOo01UtrHGhXiYaL9Dte4', '{"id":"file-shim-4fgZOo01UtrHGhXiYaL9Dte4","thread_id":"","created_at":1799458522.9643497,"filename":"menu.txt","size":28,"purpose":"assistants"}', '', 'aaad672130e8b973', 'assistants', NULL);
INSERT INTO shim_files VALUES (3, '', 'file-shim-mdAGRcA2GDatBZUHv35yomD7', NULL, '', 'aaad672130e8b973', 'assistants', NULL);
INSERT INTO shim_files VALUES (4, '', 'assistant-chart', '{"id":"assistant-chart","thread_id":"thread_old1","created_at":1750000000,"filename":"chart.png","size":16,"purpose":"assistants_output"}', 'thread_old1', NULL, 'assistants_output', NULL);
INSERT INTO shim_grants VALUES ('file-billing', 'billing');
INSERT INTO shim_migrations VALUES (2);
INSERT INTO shim_migrations VALUES (3);
INSERT INTO shim_migrations VALUES (4);
INSERT INTO shim_migrations VALUES (5);
INSERT INTO shim_migrations VALUES (6);
INSERT INTO shim_migrations VALUES (7);
INSERT INTO shim_migrations VALUES (8);
INSERT INTO shim_outcomes VALUES ('', 'run_ZCkq4tYP8zz3waES2AtNzFQu', 'default', 1799458520.0424736, 'completed', false, 0.29172492027282715, 150, 7, NULL, 0, 0, 'test-model', 'asst_JGPDhNCvLBFzqFjstwvKEfg0');
INSERT INTO shim_outcomes VALUES ('', 'run_HoVDMh5Xdim1Oysr8SaYcjRX', 'default', 1799458520.8985627, 'failed', false, NULL, 0, 0, NULL, 0, 0, 'test-model', 'asst_JGPDhNCvLBFzqFjstwvKEfg0');
INSERT INTO shim_outcomes VALUES ('', 'run_djX6MhpnIunmRBjmMhDoTsTI', 'default', 1799458521.1574848, 'completed', false, 0.8710923194885254, 173, 1, NULL, 0, 0, 'test-model', 'asst_JGPDhNCvLBFzqFjstwvKEfg0');
INSERT INTO shim_outcomes VALUES ('', 'run_96e6aSDkSDylCgyiEFp5XPiS', 'default', 1799458522.2939608, 'completed', false, 0.09639453887939453, 17, 2, NULL, 0, 0, 'test-model', 'asst_rZaql4COeumvhMA5dfo0aUR1');
INSERT INTO shim_outcomes VALUES ('', 'run_fY7NNRy5TDmv3qvmWpEsiqS1', 'default', 1799458523.7201524, 'completed', false, 0.7309041023254395, 53, 1, NULL, 0, 0, 'test-model', 'asst_tKrUNrJRK1Lr2vLvPRK6G3Xd');
INSERT INTO shim_runs VALUES (1, '', 'run_ZCkq4tYP8zz3waES2AtNzFQu', '{"model":"test-model","instructions":"Be brief.","tools":[{"type":"function","function":{"name":"get_weather","description":"Get the current weather in a city","parameters":{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]},"strict":false}}],"id":"run_ZCkq4tYP8zz3waES2AtNzFQu","thread_id":"thread_6xSHK4WtwiWUDEDBkaDe90wz","assistant_id":"asst_JGPDhNCvLBFzqFjstwvKEfg0","created_at":1799458520.0424736,"expires_at":1799459120.0424736,"dialect":"openai","status":"completed","started_at":1799458520.4660869,"ended_at":1799458520.6143618,"backend_url":"http://127.0.0.1:46279/v1","first_output_at":1799458520.3341985,"rounds":1,"usage":{"input":150,"output":7}}', 'thread_6xSHK4WtwiWUDEDBkaDe90wz', NULL, 0, false, false, NULL);
INSERT INTO shim_runs VALUES (2, '', 'run_HoVDMh5Xdim1Oysr8SaYcjRX', '{"model":"test-model","instructions":"Be brief.","tools":[{"type":"function","function":{"name":"get_weather","description":"Get the current weather in a city","parameters":{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]},"strict":false}}],"id":"run_HoVDMh5Xdim1Oysr8SaYcjRX","thread_id":"thread_6xSHK4WtwiWUDEDBkaDe90wz","assistant_id":"asst_JGPDhNCvLBFzqFjstwvKEfg0","created_at":1799458520.8985627,"expires_at":1799459120.8985627,"dialect":"openai","status":"failed","started_at":1799458520.8988626,"ended_at":1799458520.984367,"backend_url":"http://127.0.0.1:46279/v1","error":{"code":"server_error","message":"The backend answered HTTP 401 (invalid_request_error): Wrong key."}}', 'thread_6xSHK4WtwiWUDEDBkaDe90wz', NULL, 0, false, false, NULL);
INSERT INTO shim_runs VALUES (3, '', 'run_djX6MhpnIunmRBjmMhDoTsTI', '{"model":"test-model","instructions":"Be brief.","tools":[{"type":"function","function":{"name":"get_weather","description":"Get the current weather in a city","parameters":{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]},"strict":false}}],"id":"run_djX6MhpnIunmRBjmMhDoTsTI","thread_id":"thread_6xSHK4WtwiWUDEDBkaDe90wz","assistant_id":"asst_JGPDhNCvLBFzqFjstwvKEfg0","created_at":1799458521.1574848,"expires_at":1799459121.1574848,"dialect":"openai","status":"completed","started_at":1799458521.157762,"ended_at":1799458522.058204,"backend_url":"http://127.0.0.1:46279/v1","first_output_at":1799458522.028577,"usage":{"input":173,"output":1}}', 'thread_6xSHK4WtwiWUDEDBkaDe90wz', NULL, 0, false, false, NULL);
INSERT INTO shim_runs VALUES (4, '', 'run_96e6aSDkSDylCgyiEFp5XPiS', '{"model":"test-model","tools":[{"type":"code_interpreter"}],"id":"run_96e6aSDkSDylCgyiEFp5XPiS","thread_id":"thread_1lWClqW5E2LUZcAL18swK2pU","assistant_id":"asst_rZaql4COeumvhMA5dfo0aUR1","created_at":1799458522.2939608,"expires_at":1799459122.2939608,"dialect":"openai","status":"completed","started_at":1799458522.298114,"ended_at":1799458522.4832351,"backend_url":"http://127.0.0.1:46279/v1","first_output_at":1799458522.3903553,"usage":{"input":17,"output":2}}', 'thread_1lWClqW5E2LUZcAL18swK2pU', NULL, 0, false, false, NULL);
INSERT INTO shim_runs VALUES (5, '', 'run_fY7NNRy5TDmv3qvmWpEsiqS1', '{"model":"test-model","tools":[{"type":"file_search","file_search":{"ranking_options":{"ranker":"default_2024_08_21","score_threshold":0.0}}}],"tool_resources":{"file_search":{"vector_store_ids":["vs_shimOR3kr97tSTZBCWY6XNdfGG68"]}},"id":"run_fY7NNRy5TDmv3qvmWpEsiqS1","thread_id":"thread_PNvr4e8VgkM7REUK950NW0sb","assistant_id":"asst_tKrUNrJRK1Lr2vLvPRK6G3Xd","created_at":1799458523.7201524,"expires_at":1799459123.7201524,"dialect":"openai","status":"completed","started_at":1799458523.7243989,"ended_at":1799458524.5215747,"backend_url":"http://127.0.0.1:39521/v1","first_output_at":1799458524.4510565,"usage":{"input":53,"output":1}}', 'thread_PNvr4e8VgkM7REUK950NW0sb', NULL, 0, false, false, NULL);
INSERT INTO shim_search_chunks VALUES (1, 0, '', 'vs_shimOR3kr97tSTZBCWY6XNdfGG68', 'file-shim-4fgZOo01UtrHGhXiYaL9Dte4', 0, 'Tacos are served on Tuesday.');
INSERT INTO shim_search_chunks VALUES (2, 0, '', 'vs_shimrMJA2jTqhglQrMndackqK7Z8', 'file-shim-4fgZOo01UtrHGhXiYaL9Dte4', 0, 'Tacos are served on Tuesday.');
INSERT INTO shim_search_postings VALUES (1, -1, '\x01000054ab88c0890100a0a8a5b52f5e010010d70f9569ea010000e499c41fe90100c084dca4c778');
INSERT INTO shim_search_postings VALUES (2, -1, '\x01000054ab88c0890100a0a8a5b52f5e010010d70f9569ea010000e499c41fe90100c084dca4c778');
INSERT INTO shim_search_segments VALUES (1, '', 'vs_shimOR3kr97tSTZBCWY6XNdfGG68', '\xabc9aec14202dabb050002');
INSERT INTO shim_search_segments VALUES (2, '', 'vs_shimrMJA2jTqhglQrMndackqK7Z8', '\xabc9aec14202dabb050002');
INSERT INTO shim_threads VALUES (1, '', 'thread_6xSHK4WtwiWUDEDBkaDe90wz', '{"id":"thread_6xSHK4WtwiWUDEDBkaDe90wz","created_at":1799458519.9583786,"omitted":[{"origin":"http://127.0.0.1:46279/v1 test-model","until":1799462122.0536623,"keys":{"entry":["msg_zrkT2r4LFraUJwXpspkMd0ya"]}}]}', 6, 'aaad672130e8b973', 1799458519.9583786, NULL);
INSERT INTO shim_threads VALUES (2, '', 'thread_1lWClqW5E2LUZcAL18swK2pU', '{"id":"thread_1lWClqW5E2LUZcAL18swK2pU","created_at":1799458522.18197,"container":{"backend":"http://127.0.0.1:46279/v1","id":"cntr_1","file_ids":[]}}', 2, 'aaad672130e8b973', 1799458522.18197, NULL);
INSERT INTO shim_threads VALUES (3, '', 'thread_PNvr4e8VgkM7REUK950NW0sb', '{"id":"thread_PNvr4e8VgkM7REUK950NW0sb","created_at":1799458523.6062534,"tool_resources":{"file_search":{"vector_store_ids":["vs_shimrMJA2jTqhglQrMndackqK7Z8"]}},"own_stores":{"vs_shimrMJA2jTqhglQrMndackqK7Z8":"(store)"},"store_files":{"vs_shimrMJA2jTqhglQrMndackqK7Z8":{"file-shim-4fgZOo01UtrHGhXiYaL9Dte4":{}}}}', 2, 'aaad672130e8b973', 1799458523.6062534, NULL);
INSERT INTO shim_threads VALUES (4, '', 'thread_old1', '{"id":"thread_old1","created_at":1799458524,"metadata":{"customer":"17"},"twin":{"side":"legacy","id":"thread_old1","through":"msg_old4"},"backed_up_at":1799458524.7504537}', 3, '9ed00b4993f224b7', 1799458524, NULL);
INSERT INTO shim_vector_store_files VALUES (1, '', 'file-shim-4fgZOo01UtrHGhXiYaL9Dte4', '{"id":"file-shim-4fgZOo01UtrHGhXiYaL9Dte4","store_id":"vs_shimOR3kr97tSTZBCWY6XNdfGG68","created_at":1799458523.264868,"filename":"menu.txt","batch_id":"vsfb_shimKJzBs2hg3t72uosMKawIbxfW","status":"completed","usage_bytes":28}', 'vs_shimOR3kr97tSTZBCWY6XNdfGG68', 'vsfb_shimKJzBs2hg3t72uosMKawIbxfW', 'completed', 28, NULL, 1799458538.3165045, 1);
INSERT INTO shim_vector_store_files VALUES (2, '', 'file-shim-4fgZOo01UtrHGhXiYaL9Dte4', '{"id":"file-shim-4fgZOo01UtrHGhXiYaL9Dte4","store_id":"vs_shimrMJA2jTqhglQrMndackqK7Z8","created_at":1799458523.9597254,"filename":"menu.txt","status":"completed","usage_bytes":28}', 'vs_shimrMJA2jTqhglQrMndackqK7Z8', NULL, 'completed', 28, NULL, 1799458539.0358825, 1);
INSERT INTO shim_vector_stores VALUES (1, '', 'vs_shimOR3kr97tSTZBCWY6XNdfGG68', '{"id":"vs_shimOR3kr97tSTZBCWY6XNdfGG68","created_at":1799458523.0835705,"last_active_at":1799458523.264868,"name":"Menus","metadata":{"a":"b"}}', 'aaad672130e8b973');
INSERT INTO shim_vector_stores VALUES (2, '', 'vs_shimrMJA2jTqhglQrMndackqK7Z8', '{"id":"vs_shimrMJA2jTqhglQrMndackqK7Z8","created_at":1799458523.8583179,"last_active_at":1799458523.9597254,"name":"thread_PNvr4e8VgkM7REUK950NW0sb","idle_days":7}', 'aaad672130e8b973');
INSERT INTO shim_version VALUES (1);
SELECT pg_catalog.setval('shim_assistants_seq_seq', 4, true);
SELECT pg_catalog.setval('shim_compared_turns_seq_seq', 1, false);
SELECT pg_catalog.setval('shim_entries_seq_seq', 21, true);
SELECT pg_catalog.setval('shim_file_batches_seq_seq', 1, true);
SELECT pg_catalog.setval('shim_files_seq_seq', 4, true);
SELECT pg_catalog.setval('shim_pending_calls_seq_seq', 1, false);
SELECT pg_catalog.setval('shim_runs_seq_seq', 5, true);
SELECT pg_catalog.setval('shim_search_segments_id_seq', 2, true);
SELECT pg_catalog.setval('shim_threads_seq_seq', 4, true);
SELECT pg_catalog.setval('shim_vector_store_files_seq_seq', 2, true);
SELECT pg_catalog.setval('shim_vector_stores_seq_seq', 2, true);
ALTER TABLE ONLY shim_accounts
    ADD CONSTRAINT shim_accounts_pkey PRIMARY KEY (fingerprint, account, host);
ALTER TABLE ONLY shim_assistants
    ADD CONSTRAINT shim_assistants_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY shim_compared_turns
    ADD CONSTRAINT shim_compared_turns_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY shim_entries
    ADD CONSTRAINT shim_entries_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY shim_file_batches
    ADD CONSTRAINT shim_file_batches_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY shim_file_chunks
    ADD CONSTRAINT shim_file_chunks_pkey PRIMARY KEY (file_id, tenant, number);
ALTER TABLE ONLY shim_files
    ADD CONSTRAINT shim_files_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY shim_grants
    ADD CONSTRAINT shim_grants_pkey PRIMARY KEY (id);
ALTER TABLE ONLY shim_migrations
    ADD CONSTRAINT shim_migrations_pkey PRIMARY KEY (version);
ALTER TABLE ONLY shim_old_lists
    ADD CONSTRAINT shim_old_lists_pkey PRIMARY KEY (tenant, address, owner);
ALTER TABLE ONLY shim_outcomes
    ADD CONSTRAINT shim_outcomes_pkey PRIMARY KEY (tenant, run_id, side);
ALTER TABLE ONLY shim_pending_calls
    ADD CONSTRAINT shim_pending_calls_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY shim_runs
    ADD CONSTRAINT shim_runs_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY shim_search_chunks
    ADD CONSTRAINT shim_search_chunks_pkey PRIMARY KEY (segment, slot);
ALTER TABLE ONLY shim_search_postings
    ADD CONSTRAINT shim_search_postings_pkey PRIMARY KEY (segment, bucket);
ALTER TABLE ONLY shim_search_segments
    ADD CONSTRAINT shim_search_segments_pkey PRIMARY KEY (id);
ALTER TABLE ONLY shim_search_vectors
    ADD CONSTRAINT shim_search_vectors_pkey PRIMARY KEY (segment, first_slot);
ALTER TABLE ONLY shim_threads
    ADD CONSTRAINT shim_threads_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY shim_vector_store_files
    ADD CONSTRAINT shim_vector_store_files_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY shim_vector_stores
    ADD CONSTRAINT shim_vector_stores_pkey PRIMARY KEY (seq);
CREATE INDEX shim_assistants_age ON shim_assistants USING btree (tenant, created_at, seq) WHERE (doc IS NOT NULL);
CREATE UNIQUE INDEX shim_assistants_id ON shim_assistants USING btree (tenant, id);
CREATE INDEX shim_assistants_order ON shim_assistants USING btree (tenant, seq);
CREATE INDEX shim_assistants_owner ON shim_assistants USING btree (tenant, owner);
CREATE INDEX shim_compared_turns_order ON shim_compared_turns USING btree (tenant, comparison_id, seq);
CREATE INDEX shim_compared_turns_thread ON shim_compared_turns USING btree (tenant, thread_id);
CREATE UNIQUE INDEX shim_entries_id ON shim_entries USING btree (tenant, thread_id, id);
CREATE INDEX shim_entries_order ON shim_entries USING btree (tenant, thread_id, seq);
CREATE INDEX shim_entries_run ON shim_entries USING btree (tenant, thread_id, run_id, seq);
CREATE UNIQUE INDEX shim_file_batches_id ON shim_file_batches USING btree (tenant, store_id, id);
CREATE INDEX shim_file_chunks_thread ON shim_file_chunks USING btree (tenant, thread_id);
CREATE INDEX shim_files_expiry ON shim_files USING btree (tenant, expires_at);
CREATE UNIQUE INDEX shim_files_id ON shim_files USING btree (id, tenant);
CREATE INDEX shim_files_thread ON shim_files USING btree (tenant, thread_id);
CREATE INDEX shim_grants_tenant ON shim_grants USING btree (tenant);
CREATE INDEX shim_outcomes_figures ON shim_outcomes USING btree (tenant, created_at, side, status, fell_back, first_output_seconds, input_tokens, output_tokens);
CREATE INDEX shim_outcomes_thread ON shim_outcomes USING btree (tenant, remote_thread_id);
CREATE INDEX shim_pending_calls_object ON shim_pending_calls USING btree (tenant, object_id, seq);
CREATE INDEX shim_pending_calls_order ON shim_pending_calls USING btree (tenant, address, collection, seq);
CREATE INDEX shim_runs_failed ON shim_runs USING btree (tenant, seq, thread_id) WHERE ((doc ~~ '%"status":"failed"%'::text) OR (doc ~~ '%"status":"expired"%'::text));
CREATE UNIQUE INDEX shim_runs_id ON shim_runs USING btree (tenant, thread_id, id);
CREATE INDEX shim_runs_order ON shim_runs USING btree (tenant, thread_id, seq);
CREATE INDEX shim_runs_worker ON shim_runs USING btree (worker);
CREATE UNIQUE INDEX shim_search_chunks_file ON shim_search_chunks USING btree (file_id, store_id, tenant, number);
CREATE INDEX shim_search_segments_store ON shim_search_segments USING btree (tenant, store_id, id);
CREATE INDEX shim_threads_age ON shim_threads USING btree (tenant, created_at, seq) WHERE (doc IS NOT NULL);
CREATE UNIQUE INDEX shim_threads_id ON shim_threads USING btree (tenant, id);
CREATE INDEX shim_threads_owner ON shim_threads USING btree (tenant, owner, created_at, seq) WHERE (doc IS NOT NULL);
CREATE INDEX shim_threads_remote ON shim_threads USING btree (tenant, remote_id) WHERE (remote_id IS NOT NULL);
CREATE INDEX shim_vector_store_files_batch ON shim_vector_store_files USING btree (tenant, batch_id, status);
CREATE UNIQUE INDEX shim_vector_store_files_id ON shim_vector_store_files USING btree (tenant, id, store_id);
CREATE INDEX shim_vector_store_files_order ON shim_vector_store_files USING btree (tenant, store_id, seq);
CREATE INDEX shim_vector_store_files_status ON shim_vector_store_files USING btree (tenant, status, store_id, seq);
CREATE INDEX shim_vector_store_files_worker ON shim_vector_store_files USING btree (worker);
CREATE UNIQUE INDEX shim_vector_stores_id ON shim_vector_stores USING btree (tenant, id);
