CREATE VIEW IF NOT EXISTS retinue.verdicts AS
SELECT
    trace_id, task_id, team, tenant, seq, at, agent, step, path,
    JSONExtractString(facts, 'kind') AS kind,
    JSONExtractString(facts, 'judge') AS judge,
    JSONExtractString(facts, 'risk') AS risk,
    JSONExtract(facts, 'passed', 'Bool') AS passed,
    JSONExtractString(payload, 'reason') AS reason,
    payload AS verdict
FROM retinue.events AS e
WHERE e.kind = 'verdict';

CREATE VIEW IF NOT EXISTS retinue.pass_rates AS
SELECT team, tenant, agent, kind, count() AS verdicts, countIf(v.passed) AS passed, passed / verdicts AS pass_rate
FROM retinue.verdicts AS v
GROUP BY team, tenant, agent, kind;

CREATE VIEW IF NOT EXISTS retinue.deliveries AS
SELECT
    trace_id, task_id, team, tenant, seq, at,
    JSONExtractString(facts, 'id') AS message_id,
    JSONExtractString(facts, 'topic') AS topic,
    JSONExtractString(facts, 'sender') AS sender,
    JSONExtractString(facts, 'receiver') AS receiver,
    JSONExtractString(facts, 'kind') AS kind,
    JSONExtractString(facts, 'outcome') AS outcome,
    JSONExtractString(facts, 'receiver_trace_id') AS receiver_trace_id,
    JSONExtractString(facts, 'detail') AS detail,
    JSONExtract(facts, 'context', 'Array(String)') AS context,
    parseDateTime64BestEffortOrNull(JSONExtractString(facts, 'deadline'), 6, 'UTC') AS deadline,
    JSONExtractUInt(facts, 'attempt') AS attempt,
    JSONExtract(facts, 'trail', 'Array(String)') AS trail,
    JSONExtractRaw(payload, 'message') AS message
FROM retinue.events AS e
WHERE e.kind = 'delivery';
