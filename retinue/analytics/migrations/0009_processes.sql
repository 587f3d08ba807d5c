-- A row for each write of work that failed, or that an operator undid.
CREATE VIEW IF NOT EXISTS retinue.undos AS
SELECT
    trace_id, task_id, team, tenant, seq, at,
    JSONExtractString(facts, 'write_path') AS path,
    JSONExtractString(facts, 'tool') AS tool,
    JSONExtractRaw(facts, 'arguments') AS arguments,
    JSONExtractString(facts, 'idempotency_key') AS idempotency_key,
    JSONExtractString(facts, 'undo') AS undo,
    JSONExtractString(facts, 'outcome') AS outcome,
    toBool(outcome NOT IN ('undone', 'did_nothing')) AS stands,
    JSONExtractString(facts, 'reason') AS reason
FROM retinue.events
WHERE kind = 'undo';

-- Spend is summed over calls, not read from the envelope, so it is right while a task runs and after a reset.
-- A sub-team's events have its own name as `team`, and the ids of the task that it works for.
CREATE OR REPLACE VIEW retinue.tasks AS
WITH
    kind = 'model_call' AS is_call,
    JSONExtract(facts, 'cost_usd', 'Nullable(Float64)') AS call_cost,
    argMaxIf((kind, facts, at), (at, seq), kind LIKE 'task%') AS latest,
    latest.1 = 'task_ended' AS ended,
    groupUniqArrayIf(JSONExtractString(facts, 'hold_id'), kind = 'hold_opened') AS opened,
    groupUniqArrayIf(JSONExtractString(facts, 'hold_id'), kind = 'hold_closed') AS closed,
    groupUniqArrayIf(JSONExtractString(facts, 'wait_id'), kind = 'wait_ended') AS waits_ended,
    groupUniqArrayIf((JSONExtractString(facts, 'wait_id'), JSONExtractString(facts, 'why')), kind = 'waiting') AS waits
SELECT
    trace_id, task_id,
    argMin(e.team, (kind != 'task_started', at)) AS team,
    tenant,
    anyIf(JSONExtractString(facts, 'team_version'), kind = 'task_started') AS team_version,
    multiIf(ended, JSONExtractString(latest.2, 'status'), hasAll(closed, opened) AND empty(waits_for), 'running', 'waiting') AS status,
    JSONExtract(latest.2, 'error_code', 'Nullable(String)') AS error_code,
    JSONExtract(latest.2, 'error', 'Nullable(String)') AS error,
    min(at) AS started_at,
    if(ended, latest.3, NULL) AS ended_at,
    sumIf(JSONExtractUInt(facts, 'input_tokens'), is_call) AS input_tokens,
    sumIf(JSONExtractUInt(facts, 'output_tokens'), is_call) AS output_tokens,
    if(countIf(is_call) = 0, 0, round(sumIf(call_cost, is_call), 12)) AS cost_usd,
    countIf(is_call AND call_cost IS NULL) AS unpriced_calls,
    anyIf(JSONExtractString(facts, 'fork_of'), kind = 'task_started') AS fork_of,
    anyIf(JSONExtractString(facts, 'trial'), kind = 'task_started') AS trial,
    if(ended, [], arraySort(arrayMap(
        wait -> substring(wait.2, length('for ') + 1),
        arrayFilter(wait -> wait.1 != '' AND NOT has(waits_ended, wait.1), waits)
    ))) AS waits_for
FROM retinue.events AS e
WHERE kind IN ('task_started', 'task_reset', 'task_ended', 'model_call', 'hold_opened', 'hold_closed', 'waiting', 'wait_ended')
GROUP BY trace_id, task_id, tenant;
