//! Hash partitioning on one thread, beside DataFusion's `BatchPartitioner` with a `BatchCoalescer` per lane.
//!
//! Both get the same batches and end with whole pages, which are dropped as they come. A run includes
//! setting up and handing out the last, half-built pages.

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{
    ArrayRef, Decimal128Array, DictionaryArray, Int32Array, Int64Array, RecordBatch, StringArray,
};
use arrow::compute::BatchCoalescer;
use datafusion::physical_plan::expressions::col;
use datafusion::physical_plan::metrics::Time;
use datafusion::physical_plan::repartition::BatchPartitioner;
use flightx_exchange::kernel::{Level, Partitioner, logical_bytes};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tpchgen::generators::LineItemGenerator;
use tpchgen_arrow::LineItemArrow;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const LANES: [usize; 4] = [4, 16, 64, 256];
const BATCH_ROWS: usize = 8192;
/// A run cycles through these, which is too many keys for a branch predictor to learn.
const DISTINCT_BATCHES: usize = 8;
/// Enough for DataFusion to fill a batch in each of 256 lanes.
const FEWEST_BATCHES_PER_RUN: usize = 288;
const BYTES_PER_RUN: usize = 128 << 20;
const RUNS: usize = 5;

/// The key is the first column.
struct Input {
    name: &'static str,
    batches: Vec<RecordBatch>,
    in_mean: bool,
}

/// Prints a Markdown table.
pub fn run() -> Result<()> {
    println!("| input | lanes | flightx GB/s | DataFusion GB/s | ratio |");
    println!("|---|---:|---:|---:|---:|");
    let mut ratios = Vec::new();
    for input in inputs()? {
        for lanes in LANES {
            let [ours, theirs] = speeds(&input.batches, lanes)?;
            let (name, ratio) = (input.name, ours / theirs);
            println!("| {name} | {lanes} | {ours:.2} | {theirs:.2} | {ratio:.2} |");
            ratios.extend(input.in_mean.then_some(ratio));
        }
    }
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    let lowest = ratios.iter().copied().fold(f64::INFINITY, f64::min);
    println!("\nGeometric mean of {} ratios: {mean:.2}. Lowest: {lowest:.2}.", ratios.len());
    Ok(())
}

/// The median GB/s of flightx and of DataFusion, which take turns.
fn speeds(distinct: &[RecordBatch], lanes: usize) -> Result<[f64; 2]> {
    let cycle_bytes: usize = distinct.iter().map(logical_bytes).sum();
    let cycles = (BYTES_PER_RUN / cycle_bytes).max(FEWEST_BATCHES_PER_RUN / distinct.len());
    let batches: Vec<_> = distinct.iter().cycle().take(cycles * distinct.len()).collect();
    let rows: usize = batches.iter().map(|batch| batch.num_rows()).sum();

    type Contender = fn(&[&RecordBatch], usize) -> Result<usize>;
    let contenders: [(&str, Contender); 2] = [("flightx", flightx), ("DataFusion", datafusion)];
    let mut seconds = [[0.0; RUNS]; 2];
    for run in 0..RUNS {
        for ((name, contender), seconds) in contenders.iter().zip(&mut seconds) {
            let start = Instant::now();
            let delivered = contender(&batches, lanes)?;
            seconds[run] = start.elapsed().as_secs_f64();
            if delivered != rows {
                return Err(format!("{name} delivered {delivered} of {rows} rows").into());
            }
        }
    }
    Ok(seconds.map(|mut seconds| {
        seconds.sort_by(f64::total_cmp);
        (cycles * cycle_bytes) as f64 / seconds[RUNS / 2] / 1e9
    }))
}

/// Pages are sized as an output buffer sizes them.
fn flightx(batches: &[&RecordBatch], lanes: usize) -> Result<usize> {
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
    for &batch in batches {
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
fn datafusion(batches: &[&RecordBatch], lanes: usize) -> Result<usize> {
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
    for &batch in batches {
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

fn inputs() -> Result<Vec<Input>> {
    let rng = &mut StdRng::seed_from_u64(1);
    let mut generate = |columns: &dyn Fn(&mut StdRng) -> Vec<ArrayRef>| {
        let named = |(index, column)| (format!("c{index}"), column);
        let batch = |_| RecordBatch::try_from_iter(columns(rng).into_iter().enumerate().map(named));
        (0..DISTINCT_BATCHES).map(batch).collect::<std::result::Result<_, _>>()
    };
    let lineitem =
        LineItemArrow::new(LineItemGenerator::new(1.0, 1, 1)).with_batch_size(BATCH_ROWS);
    let inputs = [
        ("one Int64", generate(&|rng| vec![numbers(rng)])?, true),
        ("16 Int64", generate(&|rng| (0..16).map(|_| numbers(rng)).collect())?, true),
        ("lineitem", lineitem.take(DISTINCT_BATCHES).collect::<std::result::Result<_, _>>()?, true),
        ("nulls and dictionaries (not in the mean)", generate(&nulls_and_dictionaries)?, false),
    ];
    Ok(inputs.map(|(name, batches, in_mean)| Input { name, batches, in_mean }).into())
}

fn numbers(rng: &mut StdRng) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values((0..BATCH_ROWS).map(|_| rng.random())))
}

/// A key, then a decimal, a string and a dictionary that are each null in one row of ten.
fn nulls_and_dictionaries(rng: &mut StdRng) -> Vec<ArrayRef> {
    let key = numbers(rng);
    let mut below = |end: i32| -> Vec<Option<i32>> {
        let value = |_| rng.random_bool(0.9).then(|| rng.random_range(0..end));
        (0..BATCH_ROWS).map(value).collect()
    };
    let prices = below(1_000_000).into_iter().map(|price| price.map(i128::from));
    let names = below(1_000_000).into_iter().map(|id| id.map(|id| format!("Customer#{id}")));
    let nations = StringArray::from_iter_values((0..25).map(|id| format!("nation {id}")));
    vec![
        key,
        Arc::new(Decimal128Array::from_iter(prices)),
        Arc::new(StringArray::from_iter(names)),
        Arc::new(DictionaryArray::new(Int32Array::from(below(25)), Arc::new(nations))),
    ]
}
