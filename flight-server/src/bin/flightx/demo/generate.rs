//! Writes the eight TPC-H tables as Parquet, a folder each, on every core. The same scale always
//! gives the same files, whatever the machine.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use arrow::array::RecordBatchReader;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_writer::ArrowWriterOptions;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::WriterProperties;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use tpchgen::generators as rows;
use tpchgen_arrow as batches;

const ROW_GROUP_ROWS: usize = 128 * 1024;
const FILE_ROWS: f64 = 2_000_000.0;

struct Table {
    name: &'static str,
    /// About this many at scale 1, or 0 for the two tables of fixed size.
    rows: f64,
    /// Large tables come in multiples of three files, so that three workers share them evenly.
    files_step: i32,
    /// Takes the scale, the part counted from 1, and the number of parts.
    open: fn(f64, i32, i32) -> Box<dyn RecordBatchReader>,
}

macro_rules! table {
    ($name:literal, $rows:literal, $files_step:literal, $batches:ident, $generator:ident) => {
        Table {
            name: $name,
            rows: $rows,
            files_step: $files_step,
            open: |scale, part, parts| {
                Box::new(batches::$batches::new(rows::$generator::new(scale, part, parts)))
            },
        }
    };
}

/// Largest first, so that the cores finish together.
const TABLES: [Table; 8] = [
    table!("lineitem", 6e6, 6, LineItemArrow, LineItemGenerator),
    table!("orders", 1.5e6, 3, OrderArrow, OrderGenerator),
    table!("partsupp", 8e5, 3, PartSuppArrow, PartSuppGenerator),
    table!("part", 2e5, 3, PartArrow, PartGenerator),
    table!("customer", 1.5e5, 3, CustomerArrow, CustomerGenerator),
    table!("supplier", 1e4, 1, SupplierArrow, SupplierGenerator),
    table!("nation", 0.0, 1, NationArrow, NationGenerator),
    table!("region", 0.0, 1, RegionArrow, RegionGenerator),
];

impl Table {
    fn files(&self, scale: f64) -> i32 {
        let steps = self.rows * scale / FILE_ROWS / f64::from(self.files_step);
        (steps.ceil() as i32).max(1) * self.files_step
    }

    fn write_part(
        &self,
        folder: &Path,
        scale: f64,
        part: i32,
        bar: &ProgressBar,
    ) -> io::Result<()> {
        let batches = (self.open)(scale, part + 1, self.files(scale));
        bar.set_message(self.name);
        let folder = folder.join(self.name);
        fs::create_dir_all(&folder)?;
        let file = File::create(folder.join(format!("part-{part:04}.parquet")))?;
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_max_row_group_row_count(Some(ROW_GROUP_ROWS));
        // Arrow's metadata would make other tools read the strings as views, which many cannot use.
        let options = ArrowWriterOptions::new()
            .with_properties(properties.build())
            .with_skip_arrow_metadata(true);
        let mut writer = ArrowWriter::try_new_with_options(file, batches.schema(), options)?;
        for batch in batches {
            let batch = batch.map_err(io::Error::other)?;
            writer.write(&batch)?;
            bar.inc(batch.num_rows() as u64);
        }
        writer.close()?;
        Ok(())
    }
}

pub(super) fn generate(folder: &Path, scale: f64) -> io::Result<()> {
    let all_rows: f64 = TABLES.iter().map(|table| table.rows * scale).sum();
    let style =
        ProgressStyle::with_template("{spinner} {bar:30} {percent:>3}%  {human_pos} rows  {msg}")
            .map_err(io::Error::other)?;
    let bar = ProgressBar::new(all_rows as u64)
        .with_style(style)
        .with_message("preparing the text of comments");
    bar.enable_steady_tick(Duration::from_millis(150));

    let parts =
        (TABLES.iter()).flat_map(|table| (0..table.files(scale)).map(move |part| (table, part)));
    let queue = Mutex::new(parts.collect::<Vec<_>>().into_iter());
    let work = || loop {
        let Some((table, part)) = queue.lock().next() else {
            return Ok(());
        };
        if let Err(error) = table.write_part(folder, scale, part, &bar) {
            // A full disk stops the other threads too.
            *queue.lock() = Vec::new().into_iter();
            return Err(error);
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let outcome = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        threads.into_iter().try_for_each(|thread| {
            (thread.join()).unwrap_or_else(|_| Err(io::Error::other("the generator failed")))
        })
    });
    bar.finish_and_clear();
    outcome
}
