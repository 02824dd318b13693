//! A worker's half of COPY: one stream of rows into hidden files.
//!
//! A writer holds as many rows as `files` allows. It makes one file for each folder, unless that grows too
//! large, and keeps the order of the rows within it.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use flightx_exchange::internal::conform;
use futures::TryStreamExt;

use super::files::Files;
use super::pending::{PendingRows, SpilledRows};
use super::spec::{WriteSpec, WriterId, WrittenFile};

/// Writes `input` to hidden files.
///
/// An input without rows gives no file. If this fails or is dropped, it removes what it wrote.
pub async fn write(
    spec: &WriteSpec,
    writer: WriterId,
    context: Arc<TaskContext>,
    mut input: SendableRecordBatchStream,
) -> Result<Vec<WrittenFile>> {
    let keys = if spec.keeps_keys { &[] } else { &spec.keys[..] };
    let stored: Vec<_> = (0..spec.columns.len()).filter(|c| !keys.contains(c)).collect();
    let mut files = Files::new(spec, writer, &context, &input.schema(), &stored)?;
    let mut waiting = PendingRows::default();
    let mut spilled = SpilledRows::new(Arc::clone(&context.runtime_env().disk_manager));
    while let Some(batch) = input.try_next().await? {
        if batch.num_rows() == 0 {
            continue;
        }
        let rows = conform(batch.project(&stored)?.columns(), batch.num_rows(), &files.schema)?;
        if spec.keys.is_empty() {
            append_all(&mut files, "", [Ok(rows)].into_iter()).await?;
        } else {
            waiting.add(spec, &batch, rows)?;
            if !files.may_hold(waiting.bytes) {
                set_down(std::mem::take(&mut waiting), &mut spilled, &mut files).await?;
            }
        }
    }
    for folder in waiting.folders().chain(spilled.folders()).cloned().collect::<BTreeSet<_>>() {
        append_all(&mut files, &folder, spilled.take(&folder).chain(waiting.rows_of(&folder)))
            .await?;
        files.close(&folder).await?;
    }
    files.finish().await
}

/// Writes the file that stands for a result without rows. It has the partition columns too.
pub(crate) async fn empty_file(
    spec: &WriteSpec,
    context: &TaskContext,
    schema: &Schema,
) -> Result<WrittenFile> {
    let all: Vec<_> = (0..spec.columns.len()).collect();
    let writer = WriterId { number: 0, attempt: "empty".to_owned() };
    let mut files = Files::new(spec, writer, context, schema, &all)?;
    let nothing = RecordBatch::new_empty(Arc::clone(&files.schema));
    files.append("", &nothing).await?;
    Ok(files.finish().await?.remove(0))
}

/// Makes room in memory. The first folders keep their files open, and the rows of the others go to the disk.
async fn set_down(
    waiting: PendingRows,
    spilled: &mut SpilledRows,
    files: &mut Files<'_>,
) -> Result<()> {
    for folder in waiting.folders() {
        let stays_open = files.has_room_for(folder);
        for rows in waiting.rows_of(folder) {
            let rows = rows?;
            if stays_open || !spilled.put(folder, &rows) {
                append_all(files, folder, spilled.take(folder).chain([Ok(rows)])).await?;
            }
        }
        if stays_open { files.end_row_group(folder).await? } else { files.close(folder).await? }
    }
    Ok(())
}

async fn append_all(
    files: &mut Files<'_>,
    folder: &str,
    batches: impl Iterator<Item = Result<RecordBatch>>,
) -> Result<()> {
    for rows in batches {
        files.append(folder, &rows?).await?;
        if !files.may_hold(0) {
            files.end_row_group(folder).await?;
        }
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}
