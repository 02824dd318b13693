//! The words that the shell colours and completes. The parser's own list has a thousand, among them
//! everyday column names such as `name` and `value`.

const KEYWORDS: &str = "\
    ALL ANALYZE AND ANTI ANY AS ASC BETWEEN BIGINT BOOLEAN BROADCAST BY CASE CAST COLUMNS COPY \
    CREATE CROSS CUBE CURRENT DATE DECIMAL DESC DESCRIBE DISTINCT DISTRIBUTED DOUBLE DROP ELSE END \
    EXCEPT EXCHANGE EXCHANGES EXCLUDE EXISTS EXPLAIN EXTERNAL EXTRACT FALSE FILTER FIRST FOLLOWING \
    FORMAT FROM FULL GRAPHVIZ GROUP GROUPING HASH HAVING IF ILIKE IN INNER INTEGER INTERSECT \
    INTERVAL INTO IS JOIN JSON KILL LAST LEFT LIKE LIMIT LOCATION NATURAL NOT NULL NULLS OFFSET ON \
    OPTIONS OR ORDER OUTER OVER PARQUET PARTITION PARTITIONED PRECEDING QUALIFY QUERIES QUERY RANGE \
    RECURSIVE REPLACE RIGHT ROLLUP ROW ROWS SELECT SEMI SET SETS SHARED SHOW STORED TABLE TABLES \
    THEN TIMESTAMP TO TRUE TYPE UNBOUNDED UNION UNNEST USING VALUES VARCHAR VERBOSE VIEW WHEN WHERE \
    WINDOW WITH WORKERS";

/// What may follow `SET flightx.`.
pub(super) const SETTINGS: [&str; 9] = [
    "broadcast_limit",
    "compression",
    "drivers",
    "exchange_buffer_size",
    "join_distribution",
    "min_split_size",
    "output_buffer_size",
    "page_size",
    "runtime_filters",
];

pub(super) fn keywords() -> impl Iterator<Item = &'static str> {
    KEYWORDS.split(' ')
}

pub(super) fn is_keyword(word: &str) -> bool {
    keywords().any(|keyword| keyword.eq_ignore_ascii_case(word))
}
