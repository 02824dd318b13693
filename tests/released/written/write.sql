-- Release 0.1.0 wrote the files in this folder with `flightx sql -f write.sql`, run here. They pin
-- that what its COPY wrote reads the same later. Neither they nor this script are ever edited.

COPY (
    SELECT * FROM (
        SELECT true AS flag, -7::TINYINT AS tiny, 9007199254740993 AS "Big",
               arrow_cast(18446744073709551615, 'UInt64') AS huge, 1.5::REAL AS single,
               0.1 AS wide, '12345.67'::DECIMAL(12, 2) AS price, 'é日' AS words, X'00ff' AS bytes,
               arrow_cast('a', 'Dictionary(Int32, Utf8)') AS coded, DATE '2026-01-02' AS day,
               arrow_cast('03:04:05', 'Time64(Microsecond)') AS clock,
               arrow_cast('2026-01-02T03:04:05', 'Timestamp(Second, None)') AS seconds,
               TIMESTAMP '2026-01-02 03:04:05.000006' AT TIME ZONE '+02:00' AS zoned,
               [1, NULL] AS items, named_struct('x', 1, 'Y', 'z') AS pair, MAP {'k': 1} AS lookup
    ) RIGHT JOIN (VALUES (1), (2)) AS ids (id) ON id = 1 ORDER BY id
) TO 'types.parquet';

COPY (SELECT 1 AS n, 'a' AS s WHERE false) TO 'empty/';

COPY (
    SELECT * FROM (VALUES
        (1, -12, 2.0, true, DATE '2026-01-02', TIMESTAMP '2026-01-02 03:04:05.5', '007'),
        (2, NULL, NULL, NULL, NULL, NULL, '1.10')
    ) AS t (n, i, f, b, d, t, s)
) TO 'typed/' PARTITIONED BY (i, f, b, d, t, s) OPTIONS (compression snappy);

COPY (
    SELECT * FROM (VALUES (1, 'a/b=c 100%'), (2, 'NULL'), (3, ''), (4, '.x'), (5, NULL)) AS t (n, "Key")
) TO 'escaped/' PARTITIONED BY ("Key") OPTIONS (compression gzip);

COPY (SELECT 1 AS n, 7::SMALLINT AS k)
TO 'kept/' PARTITIONED BY (k) OPTIONS (keep_partition_by_columns true, compression lz4_raw);
