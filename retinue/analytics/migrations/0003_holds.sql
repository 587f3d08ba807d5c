CREATE VIEW IF NOT EXISTS retinue.holds AS
WITH
    e.kind = 'hold_opened' AS opens,
    argMaxIf((facts, at, e.payload), at, e.kind = 'hold_closed') AS closing
SELECT
    trace_id, task_id, team, tenant,
    JSONExtractString(facts, 'hold_id') AS hold_id,
    any(JSONExtractString(facts, 'kind')) AS kind,
    any(e.step) AS step,
    any(e.path) AS path,
    anyIf(JSONExtractString(payload, 'summary'), opens) AS summary,
    min(at) AS opened_at,
    if(closing.1 = '', NULL, closing.2) AS closed_at,
    JSONExtract(closing.1, 'decision', 'Nullable(String)') AS decision,
    JSONExtract(closing.1, 'by', 'Nullable(String)') AS decided_by,
    JSONExtract(closing.1, 'note', 'Nullable(String)') AS note,
    JSONExtractRaw(closing.3, 'data') AS data
FROM retinue.events AS e
WHERE e.kind IN ('hold_opened', 'hold_closed')
GROUP BY trace_id, task_id, team, tenant, hold_id;

CREATE VIEW IF NOT EXISTS retinue.failures AS
SELECT
    trace_id, task_id, team, tenant, seq, at, agent, step, path,
    JSONExtractString(facts, 'cause') AS cause,
    JSONExtractString(facts, 'by') AS attributed_by,
    JSONExtractString(facts, 'action') AS action,
    JSONExtractString(payload, 'reason') AS reason
FROM retinue.events
WHERE kind = 'attribution';

CREATE VIEW IF NOT EXISTS retinue.notices AS
SELECT
    trace_id, task_id, team, tenant, seq, at,
    JSONExtractString(facts, 'notice_id') AS notice_id,
    JSONExtractString(facts, 'topic') AS topic,
    JSONExtractString(facts, 'hold_id') AS hold_id,
    JSONExtractString(facts, 'service') AS service,
    JSONExtractUInt(facts, 'attempt') AS attempt,
    JSONExtractString(facts, 'outcome') AS outcome,
    JSONExtract(facts, 'error', 'Nullable(String)') AS error
FROM retinue.events
WHERE kind = 'notice';
