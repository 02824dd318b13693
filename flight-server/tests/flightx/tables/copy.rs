//! COPY: what it leaves when it succeeds, and when it does not.

use super::*;

#[test]
fn what_is_written_reads_back() {
    let lake = Folder::new();
    let odd = "(VALUES (1, 'a/b=c%20'), (2, NULL), (3, ''), (4, '..'), (5, 'NULL'), (6, 'é *')) t(n, Key)";
    lake.check(&[
        (&format!("COPY (SELECT * FROM {odd}) TO '$/p/' PARTITIONED BY (\"KEY\")"), "count|6"),
        ("SELECT n, key, key IS NULL AS z FROM '$/p' ORDER BY n", "n,Key,z|1,a/b=c%20,false|2,NULL,true|3,,false|4,..,false|5,NULL,false|6,é *,false"),
        ("COPY '$/p' TO '$/one.parquet' OPTIONS (compression zstd, row_group_size 2)", "count|6"),
        ("SELECT sum(n) AS n FROM '$/one.parquet'", "n|21"),
        ("COPY (SELECT 1 AS n, 2 AS k WHERE false) TO '$/none' PARTITIONED BY (k)", "count|0"),
        ("SELECT * FROM '$/none'", "n,k"),
        ("COPY (SELECT value AS n, value % 40 AS k FROM range(20000)) TO '$/many/' PARTITIONED BY (k)", "count|20000"),
        ("SELECT count(DISTINCT n) AS n FROM '$/many' WHERE n % 40 = k", "n|20000"),
    ]);
    assert!(lake.path("one.parquet").is_file());
    assert_eq!(lake.files("many").len(), 40);
}

#[test]
fn a_target_with_files_needs_overwrite() {
    let lake = Folder::new();
    lake.put_bytes("papers/thesis.tex", "years of work");
    lake.check(&[
        ("COPY (SELECT 1 AS n, 1 AS k) TO '$/t/' PARTITIONED BY (k)", "count|1"),
        ("COPY (SELECT 2 AS n) TO '$/t/'", "!already holds files...overwrite true"),
        ("COPY (SELECT n + 1 AS n FROM '$/t') TO '$/t/' OPTIONS (overwrite true)", "count|1"),
        ("SELECT * FROM '$/t'", "n|2"),
        ("COPY (SELECT 1 AS n) TO '$/f.parquet'", "count|1"),
        ("COPY (SELECT 2 AS n) TO '$/f.parquet'", "!already exists"),
        ("COPY (SELECT 3 AS n) TO '$/f.parquet' OPTIONS (OVERWRITE TRUE)", "count|1"),
        ("SELECT * FROM '$/f.parquet'", "n|3"),
        (
            "COPY (SELECT 1) TO '$/papers/' OPTIONS (overwrite true)",
            "!only Parquet files...thesis.tex",
        ),
    ]);
    assert!(!lake.path("t/k=1").exists());
    assert_eq!(lake.files("papers"), ["papers/thesis.tex"]);
}

#[test]
fn bad_requests_write_nothing() {
    let lake = Folder::new();
    lake.check(&[
        ("COPY (SELECT 1) TO '$/o/x.csv' STORED AS PARQUET", "!not that of Parquet"),
        ("COPY (SELECT 1) TO '$/o/' STORED AS AVRO", "!writes Parquet, CSV and NDJSON"),
        ("COPY (SELECT 1) TO '$/o/' OPTIONS (overwite true)", "!Did you mean 'overwrite'?"),
        ("COPY (SELECT 1) TO '$/o/' OPTIONS (compression rar)", "!rar"),
        ("COPY (SELECT 1) TO '$/o/' OPTIONS (compression lzo)", "!lzo"),
        ("COPY (SELECT 1) TO '$/o/' OPTIONS (row_group_size 0)", "!above 0"),
        ("COPY (SELECT 1 AS k) TO '$/o/' PARTITIONED BY (k)", "!at least one column"),
        ("COPY (SELECT 1 AS day, 2) TO '$/o/' PARTITIONED BY (dya)", "!Did you mean 'day'?"),
        ("COPY (SELECT * FROM range(1) a, range(1) b) TO '$/o/'", "!two columns named 'value'"),
        ("COPY (SELECT 1 / (50000 - value) FROM range(60000)) TO '$/o/'", "!Divide by zero"),
    ]);
    assert!(!lake.path("o").exists());
}

#[test]
fn a_commit_that_was_cut_off_does_not_read_as_a_table() {
    let lake = Folder::new();
    lake.put("t/part-0.parquet", "SELECT 0 AS n");
    lake.put_bytes("t/_flightx_incomplete", "");
    lake.check(&[
        ("SELECT n FROM '$/t/*.parquet'", "!is incomplete"),
        ("COPY (SELECT 1 AS n) TO '$/t/' OPTIONS (overwrite true)", "count|1"),
        ("SELECT n FROM '$/t'", "n|1"),
    ]);
}
