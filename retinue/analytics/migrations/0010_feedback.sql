-- A row for each score that somebody has given to a task, or to one round of a conversation.
CREATE VIEW IF NOT EXISTS retinue.feedback AS
SELECT
    trace_id, task_id, team, tenant, seq, at,
    JSONExtract(facts, 'round', 'Nullable(UInt32)') AS round,
    JSONExtractFloat(facts, 'score') AS score,
    JSONExtractString(facts, 'by') AS given_by,
    JSONExtractString(payload, 'note') AS note,
    JSONExtractRaw(payload, 'expected') AS expected
FROM retinue.events
WHERE kind = 'feedback';
