//! The local exchange beside `RepartitionExec`: N drivers hash their batches to N others.
//!
//! Both get the same batches and the same runtime, and their consumers only count rows.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{PeakRecordingPool, UnboundedMemoryPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::expressions::col;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, Partitioning};
use flightx_exchange::{Distribution, OutputBuffer, Writer};
use futures::future::try_join_all;
use futures::{Stream, TryStreamExt};

use crate::Result;
use crate::inputs::{BATCH_ROWS, Input, Shape};
use crate::measure::{Runs, check_rows, interleave, mebibytes};

const BYTES_PER_RUN: usize = 512 << 20;
const LIMIT_BYTES: usize = 32 << 20;

struct Run {
    seconds: f64,
    rows: usize,
    peak_bytes: usize,
}

pub async fn run(rounds: usize) -> Result<()> {
    println!(
        "| input | drivers | flightx GB/s | `RepartitionExec` GB/s | ratio \
         | flightx peak MiB | its bound | `RepartitionExec` peak MiB |"
    );
    println!("|---|---:|---:|---:|---:|---:|---:|---:|");
    for shape in [Shape::Narrow, Shape::Wide, Shape::LineItem] {
        let input = Input::new(shape, BATCH_ROWS)?;
        for drivers in [2, 4, 8, 16] {
            let share = input.repeated(BYTES_PER_RUN / drivers);
            let runs = interleave(rounds, async |contender| {
                let shares = vec![share.batches.clone(); drivers];
                let run = match contender {
                    0 => flightx(shares).await?,
                    _ => datafusion(shares).await?,
                };
                check_rows(run.rows, share.rows() * drivers)?;
                Ok(run)
            });
            let gigabytes = (share.bytes() * drivers) as f64 / 1e9;
            let [(ours, our_peak), (theirs, their_peak)] = runs.await?.map(|runs| {
                let peak = Runs::of(&runs, |run| run.peak_bytes as f64).highest();
                (Runs::of(&runs, |run| gigabytes / run.seconds), mebibytes(peak))
            });
            let page_bytes = (LIMIT_BYTES / 2 / (drivers * drivers)).min(1 << 20);
            let bound = mebibytes((LIMIT_BYTES + drivers * page_bytes) as f64);
            let (name, ratio) = (input.name, ours.median() / theirs.median());
            println!(
                "| {name} | {drivers} | {ours} | {theirs} | {ratio:.2} | {our_peak} | {bound} \
                 | {their_peak} |"
            );
        }
    }
    Ok(())
}

/// The buffer is set up as the planner sets up a `LocalExchange`.
async fn flightx(shares: Vec<Vec<RecordBatch>>) -> Result<Run> {
    let (start, lanes) = (Instant::now(), shares.len());
    let by_key = Distribution::Hash { keys: vec![0], lanes };
    let buffer = OutputBuffer::builder(shares[0][0].schema(), by_key)
        .local()
        .writers(lanes)
        .limit_bytes(LIMIT_BYTES)
        .page_rows(2 * BATCH_ROWS)
        .build()?;
    for share in shares {
        tokio::spawn(write_all(buffer.writer()?, share));
    }
    let rows = count_all((0..lanes).map(|lane| buffer.reader(lane))).await?;
    Ok(Run { seconds: start.elapsed().as_secs_f64(), rows, peak_bytes: buffer.stats().peak_bytes })
}

async fn datafusion(shares: Vec<Vec<RecordBatch>>) -> Result<Run> {
    let (schema, lanes) = (shares[0][0].schema(), shares.len());
    let pool = Arc::new(PeakRecordingPool::new(Arc::new(UnboundedMemoryPool::default())));
    let runtime = RuntimeEnvBuilder::new().with_memory_pool(pool.clone()).build_arc()?;
    let context = Arc::new(TaskContext::default().with_runtime(runtime));
    let by_key = Partitioning::Hash(vec![col(schema.field(0).name(), &schema)?], lanes);
    let source = MemorySourceConfig::try_new_exec(&shares, schema, None)?;
    let plan = RepartitionExec::try_new(source, by_key)?;
    let start = Instant::now();
    let rows = count_all((0..lanes).map(|lane| plan.execute(lane, context.clone()))).await?;
    Ok(Run { seconds: start.elapsed().as_secs_f64(), rows, peak_bytes: pool.peak_reserved() })
}

/// A failure here reaches the readers.
pub async fn write_all(
    mut writer: Writer,
    batches: Vec<RecordBatch>,
) -> flightx_exchange::Result<()> {
    for batch in batches {
        writer.write(batch).await?;
        // As a driver does between batches, since a scan's streams are cooperative.
        tokio::task::coop::consume_budget().await;
    }
    writer.finish()
}

/// Reads each stream in a task of its own, and adds up their rows.
pub async fn count_all<S, E>(
    streams: impl Iterator<Item = std::result::Result<S, E>>,
) -> Result<usize>
where
    S: Stream<Item = std::result::Result<RecordBatch, E>> + Send + 'static,
    E: std::error::Error + Send + 'static,
{
    let mut tasks = Vec::new();
    for stream in streams {
        let add = |rows, batch: RecordBatch| std::future::ready(Ok(rows + batch.num_rows()));
        tasks.push(tokio::spawn(stream?.try_fold(0, add)));
    }
    Ok(try_join_all(tasks).await?.into_iter().sum::<std::result::Result<usize, E>>()?)
}
