//! A scan that was planned for one version of a file never yields the rows of another.
#![cfg(unix)]

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use datafusion::catalog::TableProvider;
use datafusion::common::Result;
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::collect;

use super::{Folder, state};
use crate::ready_to_read;

/// Both have the same footer: the same size, count, least value and greatest.
const OLD: [i64; 3] = [1, 2, 9];
const NEW: [i64; 3] = [1, 7, 9];

async fn planned(lake: &Folder) -> FileScanConfig {
    let plan = lake.table("t.parquet").await.scan(&state(), None, &[], None).await.unwrap();
    let source = plan.downcast_ref::<DataSourceExec>().unwrap().data_source();
    source.downcast_ref::<FileScanConfig>().unwrap().clone()
}

async fn read(scan: FileScanConfig, query_began: SystemTime) -> Result<Vec<i64>> {
    let context = state().task_ctx();
    let scan = DataSourceExec::from_data_source(ready_to_read(scan, &context, query_began)?);
    let batches = collect(scan, context).await?;
    Ok(batches[0].column(0).as_primitive::<Int64Type>().values().to_vec())
}

/// Puts `values` in the file's place with its old time, as `cp -p` or `rsync -t` would.
fn replace(lake: &Folder, values: &[i64], in_place: bool) {
    // A file system's clock moves in steps of a few milliseconds.
    std::thread::sleep(Duration::from_millis(30));
    let path = lake.path("t.parquet");
    let modified = fs::metadata(&path).unwrap().modified().unwrap();
    let written = if in_place { "t.parquet" } else { "next" };
    lake.put(written, values);
    File::options().write(true).open(lake.path(written)).unwrap().set_modified(modified).unwrap();
    fs::rename(lake.path(written), path).unwrap();
}

#[tokio::test]
async fn a_file_that_is_replaced_or_removed_after_planning_is_named() {
    for in_place in [true, false] {
        let lake = Folder::new();
        lake.put("t.parquet", &OLD);
        let (began, scan) = (SystemTime::now(), planned(&lake).await);
        assert_eq!(read(scan.clone(), began).await.unwrap(), OLD);
        replace(&lake, &NEW, in_place);
        let error = read(scan.clone(), began).await.unwrap_err().to_string();
        assert!(
            error.contains(&format!("'{}' is not the file", lake.location("t.parquet"))),
            "{error}"
        );
        assert_eq!(read(planned(&lake).await, began).await.unwrap(), NEW);

        fs::remove_file(lake.path("t.parquet")).unwrap();
        let error = read(scan, began).await.unwrap_err().to_string();
        assert!(
            error.contains(&format!("'{}' does not exist", lake.location("t.parquet"))),
            "{error}"
        );
    }
}

/// To a node with a disk of its own, the file has another stamp, from before the query.
#[tokio::test]
async fn a_nodes_own_copy_is_read_only_if_its_footer_is_the_same() {
    let lake = Folder::new();
    lake.put("t.parquet", &OLD);
    let scan = planned(&lake).await;
    replace(&lake, &OLD, false);
    assert_eq!(read(scan.clone(), SystemTime::now()).await.unwrap(), OLD);
    replace(&lake, &[1, 2, 8], false);
    let error = read(scan, SystemTime::now()).await.unwrap_err().to_string();
    assert!(error.contains("this node has another version"), "{error}");
}
