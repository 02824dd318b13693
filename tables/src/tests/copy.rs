//! What a COPY's target holds between the writers' work and the commit, and if that fails.

use std::fs;

use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{FutureExt, StreamExt, stream};

use super::{Folder, batch_of, state};
use crate::Access;
use crate::copy::{CopyRequest, WriterId, write};

fn one_row(ends: bool) -> SendableRecordBatchStream {
    let rows = stream::iter([Ok(batch_of(&[1]))]).chain(stream::pending().take(usize::from(!ends)));
    Box::pin(RecordBatchStreamAdapter::new(batch_of(&[]).schema(), rows))
}

#[tokio::test]
async fn nothing_shows_before_the_commit_and_a_failed_commit_keeps_the_old_table() {
    let (lake, state) = (Folder::new(), state());
    lake.put("t/old.parquet", &[0]);
    let options = [("overwrite".to_owned(), "true".to_owned())];
    let request =
        CopyRequest::new(&Access::unrestricted(), &lake.location("t/"), Vec::new(), None, &options);
    let context = datafusion::prelude::SessionContext::new();
    let query = context.read_batch(batch_of(&[])).unwrap();
    let target = request.unwrap().for_query(query.logical_plan()).unwrap();
    let spec = target.begin(&state).await.unwrap();
    let writer = |number| WriterId { number, attempt: "1".to_owned() };
    let mut files = Vec::new();
    for number in 0..2 {
        files.extend(write(&spec, writer(number), state.task_ctx(), one_row(true)).await.unwrap());
    }
    assert!(write(&spec, writer(2), state.task_ctx(), one_row(false)).now_or_never().is_none());
    let rows = context.read_table(std::sync::Arc::new(lake.table("t").await)).unwrap();
    assert_eq!(rows.collect().await.unwrap()[0].columns(), batch_of(&[0]).columns());

    fs::remove_file(lake.path("t").join(&files[1].hidden)).unwrap();
    target.commit(&state, &spec, files).await.unwrap_err();
    target.sweep(&state, &spec).await;
    let left: Vec<_> =
        fs::read_dir(lake.path("t")).unwrap().map(|it| it.unwrap().file_name()).collect();
    assert_eq!(left, ["old.parquet"]);
}
