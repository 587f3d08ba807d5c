-- One row for each version of each entry. Only a shelf's registrar adds rows, so a key's versions never clash.
CREATE TABLE IF NOT EXISTS retinue.memory_log
(
    layer LowCardinality(String),
    owner String,
    tenant LowCardinality(String),
    key String,
    version UInt32,
    commit UInt64,
    entry UInt64,
    replaces UInt64,
    state LowCardinality(String),
    digest String,
    text String CODEC(ZSTD),
    heading String,
    data String CODEC(ZSTD),
    entities Array(String),
    relations Array(Tuple(subject String, verb String, object String)),
    source String,
    author String,
    trace_id String,
    task_id String,
    at DateTime64(6, 'UTC'),
    expires_at Nullable(DateTime64(6, 'UTC')),
    INDEX freshness at TYPE minmax GRANULARITY 8
)
ENGINE = ReplacingMergeTree
ORDER BY (layer, owner, tenant, key, version)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    index_granularity = 256, min_compress_block_size = 1, index_granularity_bytes = 1048576;

-- Texts wait here for their registrar, so that none passes through Temporal.
CREATE TABLE IF NOT EXISTS retinue.memory_drafts
(
    batch String,
    position UInt32,
    tenant String,
    key String,
    entry UInt64,
    state LowCardinality(String),
    digest String,
    text String CODEC(ZSTD),
    heading String,
    data String CODEC(ZSTD),
    entities Array(String),
    relations Array(Tuple(subject String, verb String, object String)),
    source String,
    author String,
    trace_id String,
    task_id String,
    lifetime Nullable(Float64),
    expects Nullable(UInt32),
    restores Bool,
    drafted_at DateTime DEFAULT now()
)
ENGINE = ReplacingMergeTree
ORDER BY (batch, position)
TTL drafted_at + INTERVAL 30 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    index_granularity = 1024;

-- The next two are the index. It is made from the log, separately for each embedder.
-- A search reads a few scattered rows of this one, so its granules and blocks are small.
CREATE TABLE IF NOT EXISTS retinue.memory_passages
(
    shelf UInt64,
    passage UInt64,
    entry UInt64,
    tenant LowCardinality(String),
    key String,
    heading String,
    text String,
    terms Array(String),
    vector Array(Float32) CODEC(NONE)
)
ENGINE = ReplacingMergeTree
ORDER BY (shelf, passage)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    index_granularity = 16, min_compress_block_size = 1;

-- `shelf` stands for a shelf and an embedder. A term that starts with @ is an entity.
-- The empty term lists every passage, with the signs of its vector.
CREATE TABLE IF NOT EXISTS retinue.memory_terms
(
    shelf UInt64,
    tenant LowCardinality(String),
    term String,
    passage UInt64,
    entry UInt64,
    hex_signs String,
    signs String MATERIALIZED unhex(hex_signs)
)
ENGINE = ReplacingMergeTree
ORDER BY (shelf, tenant, term, passage)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    index_granularity = 2048;

CREATE TABLE IF NOT EXISTS retinue.cached_answers
(
    tenant String,
    asker String,
    marks String,
    question String,
    embedder String,
    wording Array(String),
    vector Array(Float32),
    text String CODEC(ZSTD),
    tokens UInt64,
    cost_usd Nullable(Float64),
    source_trace_id String,
    expires_at DateTime64(6, 'UTC')
)
ENGINE = ReplacingMergeTree(expires_at)
ORDER BY (tenant, asker, marks, question)
TTL toDateTime(expires_at) + INTERVAL 1 SECOND
SETTINGS index_granularity = 256;

-- Each definition that a worker has served, for commands that are given only a team's name.
CREATE TABLE IF NOT EXISTS retinue.definitions
(
    team String,
    version String,
    definition String CODEC(ZSTD),
    file String,
    served_at DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = ReplacingMergeTree(served_at)
ORDER BY (team, version)
SETTINGS index_granularity = 16;

CREATE VIEW IF NOT EXISTS retinue.memories AS
SELECT
    layer, owner, tenant, key, version, commit,
    multiIf(
        m.state != 'live', m.state,
        version < max(version) OVER (PARTITION BY layer, owner, tenant, key), 'replaced',
        expires_at <= now64(6), 'expired',
        'live'
    ) AS status,
    text, data, entities, relations, author, trace_id, task_id, at, expires_at
FROM retinue.memory_log AS m FINAL;

CREATE VIEW IF NOT EXISTS retinue.memory_reads AS
SELECT
    trace_id, task_id, team, tenant, seq, at, agent, step, path,
    JSONExtractString(facts, 'tool') AS tool,
    JSONExtractString(facts, 'shelf', 'layer') AS layer,
    JSONExtractString(facts, 'shelf', 'owner') AS owner,
    seen.key AS key, seen.version AS version, seen.shared AS shared
FROM retinue.events
ARRAY JOIN JSONExtract(facts, 'saw', 'Array(Tuple(key String, version UInt32, shared Bool))') AS seen
WHERE kind = 'tool_call';

CREATE VIEW IF NOT EXISTS retinue.cache_hits AS
SELECT
    trace_id, task_id, team, tenant, seq, at, agent, step, path,
    JSONExtractString(facts, 'cache') AS cache,
    JSONExtractString(facts, 'match') AS match,
    JSONExtractString(facts, 'source_trace_id') AS source_trace_id,
    JSONExtractUInt(facts, 'saved_tokens') AS saved_tokens,
    JSONExtract(facts, 'saved_usd', 'Nullable(Float64)') AS saved_usd
FROM retinue.events
WHERE kind = 'cache_hit';
