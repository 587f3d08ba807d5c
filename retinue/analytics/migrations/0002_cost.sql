-- `cost_usd` covers the priced calls, and is NULL where there is none.
CREATE VIEW IF NOT EXISTS retinue.cost_by_team AS
SELECT
    team, tenant, count() AS calls, sum(c.input_tokens) AS input_tokens, sum(c.output_tokens) AS output_tokens,
    round(sum(c.cost_usd), 12) AS cost_usd, countIf(c.cost_usd IS NULL) AS unpriced_calls
FROM retinue.model_calls AS c
GROUP BY team, tenant;

CREATE VIEW IF NOT EXISTS retinue.cost_by_agent AS
SELECT
    team, tenant, agent, count() AS calls, sum(c.input_tokens) AS input_tokens, sum(c.output_tokens) AS output_tokens,
    round(sum(c.cost_usd), 12) AS cost_usd, countIf(c.cost_usd IS NULL) AS unpriced_calls
FROM retinue.model_calls AS c
GROUP BY team, tenant, agent;

CREATE VIEW IF NOT EXISTS retinue.cost_by_model AS
SELECT
    team, tenant, provider, model, count() AS calls, sum(c.input_tokens) AS input_tokens, sum(c.output_tokens) AS output_tokens,
    round(sum(c.cost_usd), 12) AS cost_usd, countIf(c.cost_usd IS NULL) AS unpriced_calls
FROM retinue.model_calls AS c
GROUP BY team, tenant, provider, model;

CREATE VIEW IF NOT EXISTS retinue.cost_by_day AS
SELECT
    team, tenant, toDate(at) AS day, count() AS calls, sum(c.input_tokens) AS input_tokens, sum(c.output_tokens) AS output_tokens,
    round(sum(c.cost_usd), 12) AS cost_usd, countIf(c.cost_usd IS NULL) AS unpriced_calls
FROM retinue.model_calls AS c
GROUP BY team, tenant, day;
