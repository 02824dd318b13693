//! Hash partitioning on one thread, beside DataFusion's `BatchPartitioner` with a `BatchCoalescer` per lane.
//!
//! Both get the same batches and end with whole pages, which are dropped as they come. A run includes
//! setting up and handing out the last, half-built pages.

use std::time::Instant;

use arrow::array::RecordBatch;
use arrow::compute::BatchCoalescer;
use datafusion::physical_plan::expressions::col;
use datafusion::physical_plan::metrics::Time;
use datafusion::physical_plan::repartition::BatchPartitioner;
use flightx_exchange::kernel::{Level, Partitioner};

use crate::Result;
use crate::inputs::{BATCH_ROWS, Input, Shape};
use crate::measure::{Runs, check_rows, interleave};

const LANES: [usize; 4] = [4, 16, 64, 256];
/// Enough for DataFusion to fill a batch in each of 256 lanes.
const FEWEST_BATCHES_PER_RUN: usize = 288;
const BYTES_PER_RUN: usize = 128 << 20;

pub async fn run(rounds: usize) -> Result<()> {
    println!("| input | lanes | flightx GB/s | DataFusion GB/s | ratio |");
    println!("|---|---:|---:|---:|---:|");
    let mut ratios = Vec::new();
    for shape in [Shape::Narrow, Shape::Wide, Shape::LineItem, Shape::Nullable] {
        let input = Input::new(shape, BATCH_ROWS)?;
        let fewest_bytes = input.bytes() / input.batches.len() * FEWEST_BATCHES_PER_RUN;
        let input = input.repeated(BYTES_PER_RUN.max(fewest_bytes));
        for lanes in LANES {
            let runs = interleave(rounds, async |contender| {
                let start = Instant::now();
                let rows = [flightx, datafusion][contender](&input.batches, lanes)?;
                let seconds = start.elapsed().as_secs_f64();
                check_rows(rows, input.rows())?;
                Ok(input.bytes() as f64 / seconds / 1e9)
            });
            let [ours, theirs] = runs.await?.map(|runs| Runs::of(&runs, |speed| *speed));
            let (name, ratio) = (input.name, ours.median() / theirs.median());
            println!("| {name} | {lanes} | {ours} | {theirs} | {ratio:.2} |");
            ratios.extend((shape != Shape::Nullable).then_some(ratio));
        }
    }
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    let lowest = ratios.iter().copied().fold(f64::INFINITY, f64::min);
    println!(
        "\nGeometric mean of the first {} ratios: {mean:.2}. Lowest: {lowest:.2}.",
        ratios.len()
    );
    Ok(())
}

/// Pages are sized as an output buffer sizes them.
fn flightx(batches: &[RecordBatch], lanes: usize) -> Result<usize> {
    let page_bytes = ((16 << 20) / lanes).min(1 << 20);
    let mut partitioner = Partitioner::new(
        batches[0].schema(),
        vec![0],
        lanes,
        Level::Remote,
        page_bytes,
        usize::MAX,
    )?;
    let (mut rows, mut full) = (0, Vec::new());
    for batch in batches {
        partitioner.load(batch.clone())?;
        let mut done = false;
        while !done {
            done = partitioner.fill(lanes * page_bytes, &mut full)?;
            rows += full.drain(..).map(|(_, page)| page.num_rows()).sum::<usize>();
        }
    }
    for lane in 0..lanes {
        rows += partitioner.take(lane)?.map_or(0, |page| page.num_rows());
    }
    Ok(rows)
}

/// The coalescers are set up as `RepartitionExec` sets up its own.
fn datafusion(batches: &[RecordBatch], lanes: usize) -> Result<usize> {
    let schema = batches[0].schema();
    let key = col(schema.field(0).name(), &schema)?;
    let mut partitioner = BatchPartitioner::new_hash_partitioner(vec![key], lanes, Time::new())?;
    let coalescer = |_| {
        BatchCoalescer::new(schema.clone(), BATCH_ROWS)
            .with_biggest_coalesce_batch_size(Some(BATCH_ROWS / 2))
    };
    let mut coalescers: Vec<_> = (0..lanes).map(coalescer).collect();
    let mut rows = 0;
    let mut drain = |coalescer: &mut BatchCoalescer| {
        while let Some(page) = coalescer.next_completed_batch() {
            rows += page.num_rows();
        }
    };
    for batch in batches {
        partitioner.partition(batch.clone(), |lane, part| {
            coalescers[lane].push_batch(part)?;
            drain(&mut coalescers[lane]);
            Ok(())
        })?;
    }
    for mut coalescer in coalescers {
        coalescer.finish_buffered_batch()?;
        drain(&mut coalescer);
    }
    Ok(rows)
}
