-- When each large value was last stored, so that retention spares one that a newer task has stored again.
CREATE MATERIALIZED VIEW IF NOT EXISTS retinue.stored_times
ENGINE = ReplacingMergeTree(at) ORDER BY hash
AS SELECT hash, now64(6) AS at FROM retinue.stored_values;

CREATE TABLE IF NOT EXISTS retinue.eval_log
(
    eval_id String,
    label String,
    team String,
    team_version String,
    tenant String,
    line UInt32,
    trace_id String,
    status LowCardinality(String),
    correct Bool,
    to_person Bool,
    latency_ms UInt64,
    tokens UInt64,
    cost_usd Nullable(Float64),
    at DateTime64(6, 'UTC')
)
ENGINE = ReplacingMergeTree(at)
ORDER BY (eval_id, label, line)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE VIEW IF NOT EXISTS retinue.eval_results AS SELECT * FROM retinue.eval_log FINAL;

CREATE VIEW IF NOT EXISTS retinue.decisions AS
SELECT
    trace_id, task_id, team, tenant, seq, at, agent, step, path,
    JSONExtractString(facts, 'key') AS key,
    JSONExtractString(facts, 'condition') AS condition,
    JSONExtract(facts, 'holds', 'Bool') AS held,
    JSONExtractString(payload, 'because') AS because,
    JSONExtractRaw(payload, 'values') AS read
FROM retinue.events
WHERE kind = 'decision';
