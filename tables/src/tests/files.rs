//! Which files make a table, and which of them a scan keeps.

use datafusion::catalog::TableProvider;
use datafusion::common::stats::Precision::Exact;
use datafusion::common::{Result, ScalarValue, TableReference};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::prelude::{col, lit};

use super::{Folder, state};
use crate::{discover, name_of};

#[tokio::test]
async fn a_scan_has_only_the_files_of_matching_hive_folders_and_their_statistics() {
    let lake = Folder::new();
    for k in 1..=3 {
        lake.put(&format!("t/k={k}/a"), &[k]);
    }
    let filters = [col("k").eq(lit(2_i64)), col("n").gt(lit(0_i64))];
    let plan = lake.table("t").await.scan(&state(), None, &filters, None).await.unwrap();
    let source = plan.downcast_ref::<DataSourceExec>().unwrap().data_source();
    let config: &FileScanConfig = source.downcast_ref().unwrap();
    let files: Vec<_> = config.file_groups.iter().flat_map(|group| group.iter()).collect();
    assert_eq!(files.len(), 1);
    assert_eq!(files[0].table_reference, Some(TableReference::bare("T")));
    let statistics = files[0].statistics.as_ref().unwrap();
    assert_eq!(statistics.num_rows, Exact(1));
    assert_eq!(statistics.column_statistics[0].max_value, Exact(ScalarValue::from(2_i64)));
}

#[test]
fn a_data_folder_names_its_tables() {
    let lake = Folder::new();
    for name in ["Trips.snappy.parquet", "sales/day=1/part", "v1.2/a.parq"] {
        lake.put(name, &[1]);
    }
    for name in ["notes.csv", "scripts/run.sh", ".hidden.parquet"] {
        lake.put_bytes(name, "text");
    }
    let names = |dir| {
        let tables = discover(&lake.location(dir))?;
        Ok(tables.into_iter().map(|table| table.name).collect::<Vec<_>>()) as Result<_>
    };
    assert_eq!(names("").unwrap(), ["Trips", "sales", "v1.2", "notes"]);
    assert_eq!(names("sales").unwrap(), ["sales"]);
    lake.put("sales.parquet", &[1]);
    let error = names("").unwrap_err().to_string();
    assert!(error.contains("both be the table 'sales'"), "{error}");
    assert_eq!(name_of("s3://bucket/lake/**/*.parquet"), "lake");
    assert_eq!(name_of("s3://bucket"), "bucket");
}
