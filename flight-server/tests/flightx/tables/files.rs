//! Finding files, and uniting them into a table.

use super::*;

#[test]
fn folders_and_globs_find_every_data_file_and_no_other() {
    let lake = Folder::new();
    let data =
        ["a.PARQUET", "b.parq", "_c.parquet", "part-0", "x y/д 100%#.parquet", "x y/z/[1].parquet"];
    for (n, name) in data.iter().enumerate() {
        lake.put(&format!("t/{name}"), &format!("SELECT {n} AS n"));
    }
    for name in
        ["_SUCCESS", ".a.crc", "a.crc", "README.md", "_temporary/0/p.parquet", ".h/p.parquet"]
    {
        lake.put_bytes(&format!("t/{name}"), "junk");
    }
    lake.check(&[
        ("SELECT n FROM '$/t' ORDER BY n", "n|0|1|2|3|4|5"),
        ("SELECT t.n FROM '$/t/**/*.parquet' ORDER BY n", "n|2|4|5"),
        ("SELECT n FROM '$/t/*/*.parquet'", "n|4"),
        ("SELECT n FROM '$/t/{a,b}.*' ORDER BY n", "n|0|1"),
        ("SELECT n FROM read_parquet('$/t/x y/z/[1].parquet')", "n|5"),
        ("SELECT n FROM \"$/t/x y/../b.parq\"", "n|1"),
        ("SELECT n FROM '$/t/*.nothing'", "!no files match '$/t/*.nothing'"),
        ("SELECT n FROM '$/gone.parquet'", "!'$/gone.parquet' does not exist"),
        ("SELECT n FROM 'gs://bucket/t'", "!not gs://"),
        (
            "SELECT count(*) AS n FROM information_schema.tables WHERE table_schema = 'public'",
            "n|0",
        ),
    ]);
}

#[test]
fn bad_files_are_named() {
    let lake = Folder::new();
    lake.put("good.parquet", "SELECT value AS n FROM range(5000)");
    let mut bytes = fs::read(lake.path("good.parquet")).unwrap();
    lake.put_bytes("cut/a.parquet", &bytes[..bytes.len() / 2]);
    lake.put_bytes("empty/a.parquet", "");
    lake.put_bytes("text/a.parquet", "a,b\n1,2\n3,4\n5,6\n");
    lake.put_bytes("mixed/a.parquet", &bytes);
    lake.put_bytes("mixed/b.csv", "n\n1\n");
    lake.put_bytes("pages/a.parquet", &bytes);
    bytes[4..200].fill(0xff);
    lake.put_bytes("pages/b.parquet", &bytes);
    lake.check(&[
        ("SELECT * FROM '$/cut'", "!'$/cut/a.parquet' is cut off or damaged"),
        ("SELECT * FROM '$/empty'", "!'$/empty/a.parquet' is empty"),
        ("SELECT * FROM '$/text'", "!'$/text/a.parquet' is not a Parquet file"),
        ("SELECT * FROM '$/mixed'", "!'$/mixed/b.csv' is CSV, in a table that is read as Parquet"),
        ("SELECT * FROM '$/x.json.gz'", "!'$/x.json.gz' does not exist"),
        ("SELECT * FROM read_csv_auto('$/mixed')", "!is Parquet, and cannot be read as CSV"),
        ("CREATE EXTERNAL TABLE t STORED AS AVRO LOCATION '$/mixed'", "!not AVRO"),
        ("SELECT sum(n) FROM '$/pages'", "!cannot read '$/pages/b.parquet'"),
    ]);
}

#[test]
fn files_are_united_by_name() {
    let lake = Folder::new();
    lake.put(
        "t/a",
        r#"SELECT 1::INT AS n, 'x' AS s, 1.5::DECIMAL(4,1) AS "Fee", {'a': 1::INT} AS o"#,
    );
    lake.put("t/b", "SELECT 100.25::DECIMAL(6,2) AS fee, {'b': 'y', 'a': 2} AS o, 5000000000 AS n");
    lake.put(
        "t/c",
        "SELECT NULL AS s, -3::TINYINT AS n, arrow_cast('k', 'Dictionary(Int8, Utf8)') AS d",
    );
    lake.put("u/a", "SELECT 1 AS n");
    lake.put("u/b", "SELECT 1.5 AS n");
    lake.put("u/c", "SELECT 'one' AS n");
    lake.check(&[
        ("SELECT * FROM '$/t' ORDER BY n", "n,s,Fee,o,d|-3,NULL,NULL,NULL,k|1,x,1.50,{a: 1, b: NULL},NULL|5000000000,NULL,100.25,{a: 2, b: y},NULL"),
        // DataFusion answers these from the statistics.
        ("SELECT min(n) a, max(n) b, count(s) c, min(s) d, max(d) e FROM '$/t'", "a,b,c,d,e|-3,5000000000,1,x,k"),
        ("SELECT count(fee) a, min(fee) b, count(o) c FROM '$/t'", "a,b,c|2,1.50,2"),
        ("SELECT n FROM '$/t' WHERE fee > 2", "n|5000000000"),
        ("SELECT n FROM '$/t' WHERE fee IS NULL AND d = 'k'", "n|-3"),
        ("SELECT sum(n) AS n FROM '$/u/[ab]'", "n|2.5"),
        ("SELECT * FROM '$/u'", "!column 'n' is Int64 in '$/u/a' but Utf8View in '$/u/c'"),
    ]);
}

#[test]
fn nan_is_not_hidden_by_statistics() {
    let lake = Folder::new();
    lake.put("t", "SELECT * FROM (VALUES (1.0), ('NaN'::DOUBLE)) t(x)");
    lake.check(&[("SELECT x FROM '$/t' ORDER BY x", "x|1.0|NaN")]);
}

#[test]
fn hive_folders_are_typed_columns_that_prune() {
    let lake = Folder::new();
    lake.put("t/Day=2026-01-01/k=7/zip=007/a", "SELECT 1 AS n");
    lake.put("t/Day=2026-01-02/k=-1/zip=a%2Fb c/a", "SELECT 2 AS n");
    lake.put("t/Day=__HIVE_DEFAULT_PARTITION__/k=7/a", "SELECT 3 AS n");
    lake.put("both/k=1/a", "SELECT 1::INT AS k, 1 AS n");
    lake.put("both/k=2/a", "SELECT 2 AS n");
    lake.put("both/loose", "SELECT 3::INT AS k, 3 AS n");
    lake.check(&[
        (
            "SELECT * FROM '$/t' ORDER BY n",
            "n,Day,k,zip|1,2026-01-01,7,007|2,2026-01-02,-1,a/b c|3,NULL,7,NULL",
        ),
        ("SELECT arrow_typeof(day) a, arrow_typeof(k) b FROM '$/t' LIMIT 1", "a,b|Date32,Int64"),
        ("SELECT count(day) a, max(day) b, min(k) c FROM '$/t'", "a,b,c|2,2026-01-02,-1"),
        ("SELECT n FROM '$/t' WHERE day IS NULL", "n|3"),
        ("SELECT n FROM '$/t' WHERE k = 0", "n"),
        ("SELECT k, n FROM '$/both' WHERE k > 0 ORDER BY n", "k,n|1,1|2,2|3,3"),
        ("SELECT * FROM '$/both/k=*' ORDER BY n", "k,n|1,1|2,2"),
        (
            "CREATE EXTERNAL TABLE Typed STORED AS PARQUET PARTITIONED BY (k TEXT) LOCATION '$/t'",
            "",
        ),
        ("SELECT n, arrow_typeof(k) AS t FROM typed WHERE k = '-1'", "n,t|2,Utf8View"),
    ]);
}

#[test]
fn a_table_follows_its_files_and_a_view_keeps_its_columns() {
    let lake = Folder::new();
    lake.put("t/b", "SELECT 1 AS n");
    lake.table("t", "t");
    lake.run("CREATE VIEW v AS SELECT * FROM t").unwrap();
    lake.put("t/a", "SELECT 'new' AS s, 2::INT AS n");
    lake.check(&[
        ("SELECT * FROM t ORDER BY n", "s,n|NULL,1|new,2"),
        ("SELECT * FROM v ORDER BY n", "n|1|2"),
    ]);
    lake.put("t/b", "SELECT 9 AS n");
    lake.check(&[("SELECT max(n) AS n FROM v", "n|9")]);
    fs::remove_file(lake.path("t/b")).unwrap();
    lake.check(&[("SELECT n, arrow_typeof(n) AS t FROM v", "n,t|2,Int64")]);
    lake.put("t/a", "SELECT 0.5 AS n");
    lake.check(&[
        ("SELECT * FROM t", "n|0.5"),
        ("SELECT * FROM v", "!column 'n' of '$/t' has become Float64"),
    ]);
}
