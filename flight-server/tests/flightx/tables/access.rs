//! A server's SQL stays within the paths that it was given.
#![cfg(unix)]

use std::os::unix::fs::symlink;

use super::*;

const NO_READ: &str = "!reading '...is not allowed";
const NO_WRITE: &str = "!writing to '...is not allowed";

fn server() -> Folder {
    let lake = Folder::new();
    for name in
        ["open/a.parquet", "opener/a.parquet", "private/a.parquet", "some/a.parquet", "some/b.parq"]
    {
        lake.put(name, "SELECT 1 AS n");
    }
    let server = Server::builder().allow_write(lake.location("out"));
    lake.serve(
        server.allow_read(lake.location("open")).allow_read(lake.location("some/*.parquet")),
    );
    lake
}

#[test]
fn reads_stay_inside() {
    let lake = server();
    lake.check(&[
        ("SELECT n FROM '$/open/../open/*'", "n|1"),
        ("SELECT n FROM '$/some/*.parquet'", "n|1"),
        ("SELECT n FROM '$/some/a.parquet'", "n|1"),
        ("SELECT n FROM '$/some/b.parq'", NO_READ),
        ("SELECT n FROM '$/some'", NO_READ),
        ("SELECT n FROM '$/opener'", NO_READ),
        ("SELECT n FROM '$/open/../private'", NO_READ),
        ("SELECT n FROM '$/*/a.parquet'", NO_READ),
        ("SELECT n FROM '$/open/*/../../private'", "!cannot follow a wildcard"),
        ("SELECT n FROM '$/open/%2e%2e/private'", "!does not exist"),
        ("SELECT n FROM 'file://$/open/%2e%2e%2fprivate'", NO_READ),
        ("DESCRIBE '$/private'", NO_READ),
        ("PREPARE p AS SELECT * FROM read_parquet('$/private')", NO_READ),
        ("CREATE VIEW v AS SELECT (SELECT n FROM '$/private')", NO_READ),
        ("CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '$/private'", NO_READ),
        (
            "EXPLAIN ANALYZE CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '$/private'",
            "!takes a query",
        ),
        (
            "CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '$/open' OPTIONS (region 'x')",
            "!unknown option",
        ),
        ("COPY '$/private' TO '$/out/t/'", NO_READ),
    ]);
}

#[test]
fn a_link_made_later_is_refused_whether_or_not_it_leads_anywhere() {
    let lake = server();
    lake.table("t", "open");
    lake.run("CREATE VIEW v AS SELECT * FROM t").unwrap();
    let mut refusals = Vec::new();
    for target in ["../private/a.parquet", "../private", "../missing", "link"] {
        symlink(target, lake.path("open/link")).unwrap();
        lake.check(&[
            ("SELECT * FROM v", NO_READ),
            ("SELECT * FROM '$/open/link/a.parquet'", NO_READ),
        ]);
        refusals.push(lake.run("SELECT * FROM t").unwrap_err());
        fs::remove_file(lake.path("open/link")).unwrap();
    }
    assert!(refusals.iter().all(|r| *r == refusals[0]), "{refusals:?}");
    symlink("../some/a.parquet", lake.path("open/link")).unwrap();
    symlink(".", lake.path("open/self")).unwrap();
    lake.check(&[("SELECT n FROM t", "n|1|1")]);
}

#[test]
fn writes_stay_inside() {
    let lake = server();
    fs::create_dir_all(lake.path("out/t")).unwrap();
    symlink("../private", lake.path("out/link")).unwrap();
    symlink("../../private", lake.path("out/t/k=1")).unwrap();
    lake.check(&[
        ("COPY (SELECT 1) TO '$/open/new/'", NO_WRITE),
        ("COPY (SELECT 1) TO '$/out/../private/new/'", NO_WRITE),
        ("COPY (SELECT 1) TO '$/out/link/new.parquet'", NO_WRITE),
        (
            "COPY (SELECT 1 AS k, 2) TO '$/out/t/' PARTITIONED BY (k) OPTIONS (overwrite true)",
            "!holds a link",
        ),
        ("EXPLAIN COPY (SELECT 1) TO '$/private/new/'", NO_WRITE),
        ("EXPLAIN ANALYZE COPY (SELECT 1) TO '$/private/new/'", "!takes a query"),
        ("INSERT INTO '$/open' VALUES (2)", "!is a path"),
        ("SET Datafusion.Runtime.temp_directory = '$/private'", "!not allowed"),
        ("COPY (SELECT '../../private' AS k, 2) TO '$/out/p/' PARTITIONED BY (k)", "count|1"),
    ]);
    assert_eq!(lake.files("private"), ["private/a.parquet"]);
    assert_eq!(lake.files("open"), ["open/a.parquet"]);
}
