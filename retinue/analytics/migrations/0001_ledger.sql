-- The key ends in the event's hash, so a repeated insert collapses and a different event never does.
-- Of two rows with one key the first inserted wins, so no insert can rewrite an event.
CREATE TABLE IF NOT EXISTS retinue.event_log
(
    format UInt8,
    trace_id String,
    task_id String,
    team LowCardinality(String),
    tenant String,
    chain_id String,
    seq UInt64,
    at DateTime64(6, 'UTC'),
    kind LowCardinality(String),
    step String,
    path String,
    agent LowCardinality(String),
    facts String CODEC(ZSTD),
    payload String CODEC(ZSTD),
    salt String CODEC(ZSTD),
    payload_hash String CODEC(ZSTD),
    prev_hash String CODEC(ZSTD),
    hash String CODEC(ZSTD),
    signature String CODEC(ZSTD),
    -- Spend is also kept apart from the JSON, so that a month's sum reads only numbers.
    spent_input UInt64 MATERIALIZED JSONExtractUInt(facts, 'input_tokens'),
    spent_output UInt64 MATERIALIZED JSONExtractUInt(facts, 'output_tokens'),
    spent_usd Nullable(Float64) MATERIALIZED JSONExtract(facts, 'cost_usd', 'Nullable(Float64)'),
    seniority Int64 MATERIALIZED -toUnixTimestamp64Micro(now64(6))
)
ENGINE = ReplacingMergeTree(seniority)
PARTITION BY toYYYYMM(at)
ORDER BY (kind, trace_id, task_id, chain_id, seq, hash)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    index_granularity = 1024, min_compress_block_size = 16384;

CREATE TABLE IF NOT EXISTS retinue.stored_values
(
    hash String,
    data String CODEC(ZSTD),
    seniority Int64 MATERIALIZED -toUnixTimestamp64Micro(now64(6))
)
ENGINE = ReplacingMergeTree(seniority)
ORDER BY hash
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    index_granularity = 8, merge_max_block_size = 8;

CREATE VIEW IF NOT EXISTS retinue.events AS
SELECT trace_id, task_id, team, tenant, chain_id, seq, at, kind, step, path, agent, facts, payload, prev_hash, hash
FROM retinue.event_log FINAL;

CREATE VIEW IF NOT EXISTS retinue.model_calls AS
SELECT
    trace_id, task_id, team, tenant, seq, at, agent, step, path,
    JSONExtractUInt(facts, 'attempt') AS attempt,
    JSONExtractString(facts, 'provider') AS provider,
    JSONExtractString(facts, 'model') AS model,
    JSONExtractString(facts, 'outcome') AS outcome,
    spent_input AS input_tokens,
    spent_output AS output_tokens,
    JSONExtractUInt(facts, 'cached_tokens') AS cached_tokens,
    JSONExtractUInt(facts, 'reasoning_tokens') AS reasoning_tokens,
    JSONExtract(facts, 'estimated', 'Bool') AS estimated,
    spent_usd AS cost_usd,
    JSONExtractUInt(facts, 'latency_ms') AS latency_ms,
    JSONExtract(facts, 'error', 'Nullable(String)') AS error,
    JSONExtractString(payload, 'text') AS reply,
    JSONExtractString(facts, 'request_id') AS request_id
FROM retinue.event_log FINAL
WHERE kind = 'model_call';

CREATE VIEW IF NOT EXISTS retinue.tool_calls AS
SELECT
    trace_id, task_id, team, tenant, seq, at, agent, step, path,
    JSONExtractUInt(facts, 'attempt') AS attempt,
    JSONExtractString(facts, 'tool') AS tool,
    JSONExtractString(facts, 'effect') AS effect,
    JSONExtractRaw(facts, 'arguments') AS arguments,
    JSONExtractString(facts, 'outcome') AS outcome,
    JSONExtractString(facts, 'hold_id') AS hold_id,
    JSONExtractString(facts, 'idempotency_key') AS idempotency_key,
    JSONExtractRaw(payload, 'result') AS result,
    JSONExtractUInt(facts, 'result_bytes') AS result_bytes,
    JSONExtract(facts, 'sensitive', 'Bool') AS sensitive,
    JSONExtract(facts, 'late', 'Bool') AS late,
    JSONExtractUInt(facts, 'latency_ms') AS latency_ms,
    JSONExtract(facts, 'error', 'Nullable(String)') AS error
FROM retinue.events
WHERE kind = 'tool_call';

CREATE VIEW IF NOT EXISTS retinue.messages AS
WITH
    nullIf(JSONExtractString(facts, 'sender'), '') AS named_sender,
    nullIf(JSONExtractString(facts, 'receiver'), '') AS named_receiver
SELECT
    trace_id, task_id, team, tenant, seq, at,
    ifNull(named_sender, multiIf(e.kind IN ('task_started', 'round_started'), 'user', e.kind = 'step_ended', agent, team)) AS sender,
    ifNull(named_receiver, multiIf(e.kind IN ('task_ended', 'round_ended'), 'user', e.kind IN ('task_started', 'round_started', 'team_started', 'step_ended'), team, agent)) AS receiver,
    multiIf(e.kind LIKE '%started', 'request', e.kind LIKE '%ended', 'result', 'refusal') AS kind,
    step, path, payload,
    JSONExtractString(facts, 'dispatch') AS dispatch
FROM retinue.events AS e
WHERE e.kind IN ('task_started', 'task_ended', 'team_started', 'team_ended', 'round_started', 'round_ended')
    OR (e.kind IN ('step_started', 'step_ended', 'answer_refused') AND agent != '');

-- Spend is summed over calls, not read from the envelope, so it is right while a task runs and after a reset.
-- A sub-team's events have its own name as `team`, and the ids of the task that it works for.
CREATE VIEW IF NOT EXISTS retinue.tasks AS
WITH
    kind = 'model_call' AS is_call,
    JSONExtract(facts, 'cost_usd', 'Nullable(Float64)') AS call_cost,
    argMaxIf((kind, facts, at), (at, seq), kind LIKE 'task%') AS latest,
    latest.1 = 'task_ended' AS ended,
    groupUniqArrayIf(JSONExtractString(facts, 'hold_id'), kind = 'hold_opened') AS opened,
    groupUniqArrayIf(JSONExtractString(facts, 'hold_id'), kind = 'hold_closed') AS closed
SELECT
    trace_id, task_id,
    argMin(e.team, (kind != 'task_started', at)) AS team,
    tenant,
    anyIf(JSONExtractString(facts, 'team_version'), kind = 'task_started') AS team_version,
    multiIf(ended, JSONExtractString(latest.2, 'status'), hasAll(closed, opened), 'running', 'waiting') AS status,
    JSONExtract(latest.2, 'error_code', 'Nullable(String)') AS error_code,
    JSONExtract(latest.2, 'error', 'Nullable(String)') AS error,
    min(at) AS started_at,
    if(ended, latest.3, NULL) AS ended_at,
    sumIf(JSONExtractUInt(facts, 'input_tokens'), is_call) AS input_tokens,
    sumIf(JSONExtractUInt(facts, 'output_tokens'), is_call) AS output_tokens,
    if(countIf(is_call) = 0, 0, round(sumIf(call_cost, is_call), 12)) AS cost_usd,
    countIf(is_call AND call_cost IS NULL) AS unpriced_calls,
    anyIf(JSONExtractString(facts, 'fork_of'), kind = 'task_started') AS fork_of,
    anyIf(JSONExtractString(facts, 'trial'), kind = 'task_started') AS trial
FROM retinue.events AS e
WHERE kind IN ('task_started', 'task_reset', 'task_ended', 'model_call', 'hold_opened', 'hold_closed')
GROUP BY trace_id, task_id, tenant;
