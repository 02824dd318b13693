-- Decision support in the style of TPC-DS, on the tables of TPC-H.
-- A statement with a `name:` is timed. One without runs once, before the others.

CREATE VIEW nation_sales AS
SELECT s_nationkey AS nationkey, extract(year FROM l_shipdate) AS y,
       sum(l_extendedprice * (1 - l_discount)) AS revenue
FROM lineitem JOIN supplier ON l_suppkey = s_suppkey
GROUP BY 1, 2;

-- name: star_dimensions_first
SELECT p_brand, o_orderpriority, sum(l_extendedprice) AS sales, count(*) AS n
FROM part, supplier, orders, lineitem
WHERE l_partkey = p_partkey AND l_suppkey = s_suppkey AND l_orderkey = o_orderkey
  AND p_size < 6 AND s_acctbal > 7000
  AND o_orderdate BETWEEN DATE '1995-01-01' AND DATE '1995-06-30'
GROUP BY p_brand, o_orderpriority;

-- name: star_filter_last
SELECT c_mktsegment, n_name, sum(l_quantity * ps_supplycost) AS cost
FROM lineitem
JOIN orders ON l_orderkey = o_orderkey
JOIN partsupp ON l_partkey = ps_partkey AND l_suppkey = ps_suppkey
JOIN customer ON o_custkey = c_custkey
JOIN nation ON c_nationkey = n_nationkey
JOIN part ON l_partkey = p_partkey
WHERE p_brand = 'Brand#23' AND p_container LIKE 'SM%'
GROUP BY c_mktsegment, n_name;

-- name: snowflake
SELECT home.n_name AS buyer, abroad.n_name AS seller, sum(l_extendedprice) AS sales
FROM region buying, region selling, nation abroad, customer, lineitem, nation home, supplier, orders
WHERE buying.r_name = 'ASIA' AND selling.r_name = 'AMERICA'
  AND home.n_regionkey = buying.r_regionkey AND abroad.n_regionkey = selling.r_regionkey
  AND c_nationkey = home.n_nationkey AND s_nationkey = abroad.n_nationkey
  AND o_custkey = c_custkey AND l_orderkey = o_orderkey AND l_suppkey = s_suppkey
  AND o_orderpriority = '1-URGENT'
GROUP BY 1, 2;

-- name: left_chain
SELECT c_mktsegment, count(*) AS n, count(l_orderkey) AS returned, count(p_partkey) AS brass,
       sum(coalesce(l_extendedprice, 0)) AS refunds
FROM orders
LEFT JOIN lineitem ON l_orderkey = o_orderkey AND l_returnflag = 'R'
LEFT JOIN part ON p_partkey = l_partkey AND p_type LIKE '%BRASS'
JOIN customer ON c_custkey = o_custkey
JOIN nation ON n_nationkey = c_nationkey
WHERE n_name IN ('PERU', 'CANADA')
GROUP BY c_mktsegment;

-- name: semi_and_anti
SELECT n_name, c_mktsegment, count(*) AS n, sum(c_acctbal) AS balance
FROM customer, region, nation
WHERE c_nationkey = n_nationkey AND n_regionkey = r_regionkey AND r_name = 'AFRICA'
  AND EXISTS (SELECT 1 FROM orders, part, lineitem
              WHERE o_custkey = c_custkey AND l_orderkey = o_orderkey AND l_partkey = p_partkey
                AND p_size = 7)
  AND NOT EXISTS (SELECT 1 FROM orders
                  WHERE o_custkey = c_custkey AND o_orderdate >= DATE '1998-01-01')
GROUP BY n_name, c_mktsegment;

-- name: rollup_star
SELECT r_name, n_name, p_mfgr, sum(l_extendedprice) AS sales, avg(l_quantity) AS quantity
FROM lineitem, part, supplier, nation, region
WHERE l_partkey = p_partkey AND l_suppkey = s_suppkey AND s_nationkey = n_nationkey
  AND n_regionkey = r_regionkey AND l_shipdate >= DATE '1996-01-01'
GROUP BY ROLLUP (r_name, n_name, p_mfgr);

-- name: cube
SELECT c_mktsegment, o_orderpriority, o_orderstatus, count(*) AS n, sum(o_totalprice) AS total,
       grouping(c_mktsegment) + grouping(o_orderpriority) AS depth
FROM orders JOIN customer ON o_custkey = c_custkey
GROUP BY CUBE (c_mktsegment, o_orderpriority, o_orderstatus);

-- name: grouping_sets
SELECT l_shipmode, p_brand, p_size, count(*) AS n,
       sum(l_extendedprice) FILTER (WHERE l_returnflag = 'R') AS refunds
FROM lineitem JOIN part ON l_partkey = p_partkey
GROUP BY GROUPING SETS ((l_shipmode, p_brand), (p_size), (l_shipmode), ());

-- name: cte_twice
WITH refunds AS (
  SELECT o_custkey AS custkey, c_nationkey AS nationkey, sum(l_extendedprice) AS total
  FROM lineitem, orders, customer
  WHERE l_orderkey = o_orderkey AND o_custkey = c_custkey AND l_returnflag = 'R'
  GROUP BY 1, 2
)
SELECT custkey, total FROM refunds mine
WHERE total > (SELECT 2 * avg(total) FROM refunds peers WHERE peers.nationkey = mine.nationkey)
ORDER BY total DESC, custkey LIMIT 100;

-- name: year_over_year
WITH yearly AS (
  SELECT o_custkey AS custkey, extract(year FROM o_orderdate) AS y, sum(l_extendedprice) AS total
  FROM orders JOIN lineitem ON l_orderkey = o_orderkey
  GROUP BY 1, 2
)
SELECT a.custkey, a.total AS first_total, b.total AS second_total, c.total AS third_total
FROM yearly a, yearly b, yearly c
WHERE a.custkey = b.custkey AND b.custkey = c.custkey AND a.y = 1994 AND b.y = 1995 AND c.y = 1996
  AND b.total > a.total AND c.total > b.total
ORDER BY third_total DESC, a.custkey LIMIT 100;

-- name: view_three_times
SELECT n_name, this.y, this.revenue - prior.revenue AS growth, best.revenue AS best
FROM nation_sales this
JOIN nation_sales prior ON prior.nationkey = this.nationkey AND prior.y = this.y - 1
JOIN (SELECT y, max(revenue) AS revenue FROM nation_sales GROUP BY y) best ON best.y = this.y
JOIN nation ON n_nationkey = this.nationkey;

-- name: equal_subqueries
SELECT o_orderpriority,
       count(*) FILTER (WHERE o_totalprice > 4 * (SELECT avg(l_extendedprice) FROM lineitem)) AS large,
       count(*) FILTER (WHERE o_totalprice < (SELECT avg(l_extendedprice) FROM lineitem)) AS small
FROM orders
WHERE o_totalprice < 8 * (SELECT avg(l_extendedprice) FROM lineitem)
GROUP BY o_orderpriority;

-- name: ranked_aggregates
SELECT * FROM (
  SELECT n_name, p_type, sum(l_extendedprice) AS sales,
         sum(sum(l_extendedprice)) OVER (PARTITION BY n_name) AS nation_total,
         rank() OVER (PARTITION BY n_name ORDER BY sum(l_extendedprice) DESC) AS place
  FROM nation, part, lineitem, supplier
  WHERE l_partkey = p_partkey AND l_suppkey = s_suppkey AND s_nationkey = n_nationkey
    AND l_shipdate BETWEEN DATE '1994-01-01' AND DATE '1995-12-31'
  GROUP BY n_name, p_type
) ranked WHERE place <= 3;

-- name: intersect
SELECT count(*) AS n FROM (
  SELECT c_name, c_phone FROM customer, lineitem, orders
  WHERE c_custkey = o_custkey AND o_orderkey = l_orderkey AND l_shipmode = 'AIR' AND l_quantity > 45
  INTERSECT
  SELECT c_name, c_phone FROM customer, lineitem, orders
  WHERE c_custkey = o_custkey AND o_orderkey = l_orderkey AND l_shipmode = 'RAIL' AND l_quantity < 5
  INTERSECT
  SELECT c_name, c_phone FROM customer, orders
  WHERE c_custkey = o_custkey AND o_orderpriority = '1-URGENT'
) loyal;

-- name: union_of_channels
SELECT channel, n_name, sum(amount) AS total FROM (
  SELECT 'sold' AS channel, s_nationkey AS nationkey, l_extendedprice AS amount
  FROM lineitem, supplier WHERE l_suppkey = s_suppkey AND l_shipdate >= DATE '1997-01-01'
  UNION ALL
  SELECT 'bought', c_nationkey, o_totalprice
  FROM orders, customer WHERE o_custkey = c_custkey AND o_orderdate >= DATE '1997-01-01'
) flows, region, nation
WHERE nationkey = n_nationkey AND n_regionkey = r_regionkey AND r_name = 'EUROPE'
GROUP BY ROLLUP (channel, n_name);
