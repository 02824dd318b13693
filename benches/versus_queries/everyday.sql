-- Shapes that people write every day and that TPC-H lacks, each with a small result.
-- A statement with a `name:` is timed. One without runs once, before the others.

CREATE VIEW bands AS
SELECT p_partkey AS band,
       CAST(p_partkey * 50 AS DECIMAL(15, 2)) AS lo,
       CAST(p_partkey * 50 + 49 AS DECIMAL(15, 2)) AS hi
FROM part WHERE p_partkey <= 2000;

-- name: range_join
SELECT band, count(*) AS n, sum(l_quantity) AS quantity
FROM lineitem JOIN bands ON l_extendedprice BETWEEN lo AND hi
GROUP BY band;

-- name: range_join_bands_first
SELECT band, count(*) AS n, sum(l_quantity) AS quantity
FROM bands JOIN lineitem ON lo <= l_extendedprice AND hi > l_extendedprice
GROUP BY band;

-- name: rollup
SELECT l_returnflag, l_linestatus, l_shipmode, count(*) AS n, sum(l_extendedprice) AS sales,
       avg(l_quantity) AS quantity
FROM lineitem GROUP BY ROLLUP (l_returnflag, l_linestatus, l_shipmode);

-- name: rare_integer
SELECT * FROM lineitem WHERE l_partkey = 155;

-- name: rare_string
SELECT * FROM lineitem WHERE l_comment = 'egular courts above the';

-- name: top_wide_rows
SELECT * FROM lineitem ORDER BY l_extendedprice DESC, l_orderkey, l_linenumber LIMIT 10;

-- name: latest_per_key
SELECT o_orderstatus, count(*) AS n, sum(o_totalprice) AS total FROM (
  SELECT o_orderstatus, o_totalprice,
         row_number() OVER (PARTITION BY o_custkey ORDER BY o_orderdate DESC, o_orderkey) AS place
  FROM orders
) ranked WHERE place = 1 GROUP BY o_orderstatus;

-- name: running_sum
SELECT count(*) AS n, max(so_far) AS most, sum(so_far) AS total FROM (
  SELECT sum(o_totalprice) OVER (PARTITION BY o_custkey ORDER BY o_orderdate, o_orderkey) AS so_far
  FROM orders
) running;

-- name: running_sum_of_all
SELECT count(*) AS n, max(so_far) AS most FROM (
  SELECT sum(o_totalprice) OVER (ORDER BY o_orderdate, o_orderkey ROWS UNBOUNDED PRECEDING) AS so_far
  FROM orders
) running;

-- name: several_distincts
SELECT l_returnflag, count(DISTINCT l_partkey) AS parts, count(DISTINCT l_suppkey) AS suppliers,
       count(DISTINCT l_shipdate) AS days, sum(l_quantity) AS quantity
FROM lineitem GROUP BY l_returnflag;

-- name: many_groups
SELECT n, count(*) AS pairs, sum(quantity) AS quantity FROM (
  SELECT count(*) AS n, sum(l_quantity) AS quantity FROM lineitem GROUP BY l_partkey, l_shipdate
) grouped GROUP BY n;

-- name: string_join
SELECT c_mktsegment, count(*) AS n, sum(o_totalprice) AS total
FROM orders JOIN customer ON c_name = 'Customer#' || lpad(CAST(o_custkey AS VARCHAR), 9, '0')
GROUP BY c_mktsegment;

-- name: string_groups
SELECT l_comment, count(*) AS n FROM lineitem GROUP BY l_comment ORDER BY n DESC, l_comment LIMIT 10;

-- name: medians
SELECT l_shipmode, median(CAST(l_extendedprice AS DOUBLE)) AS price,
       median(CAST(l_quantity AS DOUBLE)) AS quantity
FROM lineitem GROUP BY l_shipmode;

-- name: medians_of_many_groups
SELECT count(*) AS n, min(price) AS lowest, max(price) AS highest FROM (
  SELECT median(CAST(o_totalprice AS DOUBLE)) AS price FROM orders GROUP BY o_custkey
) grouped;
