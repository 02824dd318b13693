//! Parquet tables in a temporary folder, and what single-process DataFusion answers over them.

use std::fs::{self, File};
use std::path::Path;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::error::DataFusionError;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::file::properties::WriterProperties;
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::runtime::Runtime;

/// Only a hang should reach this, however slow the machine.
pub const DEADLINE: Duration = Duration::from_secs(180);

/// Unoptimised DataFusion needs deep stacks for deep plans.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.thread_stack_size(64 << 20).enable_all().build().unwrap()
});

/// An error's text, for either engine.
pub type Outcome<T> = Result<T, String>;

pub fn within_deadline<T>(work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    let limited = RUNTIME.block_on(async { tokio::time::timeout(DEADLINE, work).await });
    limited.unwrap_or_else(|_| Err("it hangs".to_owned()))
}

/// A result as text, in which the encoding of a value makes no difference.
#[derive(Debug)]
pub struct Answer {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Answer {
    pub fn new(schema: &Schema, batches: &[RecordBatch]) -> Self {
        let (options, mut rows) = (FormatOptions::new().with_null("NULL"), Vec::new());
        for batch in batches {
            let columns = batch.columns().iter().map(|c| ArrayFormatter::try_new(c, &options));
            let columns: Vec<_> = columns.map(Result::unwrap).collect();
            let row = |row| columns.iter().map(|column| column.value(row).to_string()).collect();
            rows.extend((0..batch.num_rows()).map(row));
        }
        Self { columns: schema.fields().iter().map(|field| field.name().clone()).collect(), rows }
    }

    /// Requires the same rows, and the first `sorted_by` columns in the same order.
    pub fn matches(&self, expected: &Self, sorted_by: usize) -> Outcome<()> {
        if self.columns != expected.columns {
            return Err(format!("columns {:?}, expected {:?}", self.columns, expected.columns));
        }
        let [got, wanted] = [self, expected].map(|answer| {
            let mut rows: Vec<_> = answer.rows.iter().collect();
            rows.sort();
            rows
        });
        if got != wanted {
            let at = got.iter().zip(&wanted).take_while(|(a, b)| a == b).count();
            let (rows, row) = ((got.len(), wanted.len()), (got.get(at), wanted.get(at)));
            return Err(format!("(got, expected): {rows:?} rows, first differing in {row:?}"));
        }
        let keys = sorted_by.min(self.columns.len());
        match self.rows.iter().zip(&expected.rows).position(|(a, b)| a[..keys] != b[..keys]) {
            Some(row) => Err(format!("row {row} is out of order")),
            None => Ok(()),
        }
    }
}

pub struct Lake {
    folder: TempDir,
    oracle: SessionContext,
}

impl Lake {
    pub fn new() -> Self {
        let config = SessionConfig::new()
            .with_target_partitions(1)
            // With these, DataFusion's own joins can hang.
            .set_bool("datafusion.optimizer.enable_join_dynamic_filter_pushdown", false);
        Self { folder: TempDir::new().unwrap(), oracle: SessionContext::new_with_config(config) }
    }

    /// The lake in `place`, which lasts as long as any test is using it.
    pub fn shared(place: &Mutex<Weak<Self>>, fill: impl FnOnce(&Self)) -> Arc<Self> {
        let mut place = place.lock();
        place.upgrade().unwrap_or_else(|| {
            let lake = Arc::new(Self::new());
            fill(&lake);
            *place = Arc::downgrade(&lake);
            lake
        })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Makes a table with one file per query.
    pub fn table(&self, name: &str, group_rows: usize, queries: impl IntoIterator<Item = String>) {
        let files = queries.into_iter().map(|sql| self.batches(&sql).unwrap());
        self.write(name, group_rows, files);
    }

    pub fn write(
        &self,
        name: &str,
        group_rows: usize,
        files: impl Iterator<Item = (SchemaRef, Vec<RecordBatch>)>,
    ) {
        let folder = self.path().join(name);
        fs::create_dir(&folder).unwrap();
        for (index, (schema, batches)) in files.enumerate() {
            let file = File::create(folder.join(format!("{index}.parquet"))).unwrap();
            let groups = WriterProperties::builder().set_max_row_group_row_count(Some(group_rows));
            let mut writer = ArrowWriter::try_new(file, schema, Some(groups.build())).unwrap();
            batches.iter().for_each(|batch| writer.write(batch).unwrap());
            writer.close().unwrap();
        }
        let (path, options) = (folder.to_str().unwrap(), ParquetReadOptions::default());
        RUNTIME.block_on(self.oracle.register_parquet(name, path, options)).unwrap();
    }

    pub fn answer(&self, sql: &str) -> Outcome<Answer> {
        self.batches(sql).map(|(schema, batches)| Answer::new(&schema, &batches))
    }

    fn batches(&self, sql: &str) -> Outcome<(SchemaRef, Vec<RecordBatch>)> {
        let (oracle, sql) = (self.oracle.clone(), sql.to_owned());
        let query = RUNTIME.spawn(async move {
            let frame = oracle.sql(&sql).await?;
            let planned = Arc::clone(frame.schema().inner());
            let batches = frame.collect().await?;
            Ok::<_, DataFusionError>((batches.first().map_or(planned, |b| b.schema()), batches))
        });
        within_deadline(async { query.await.map_err(text)?.map_err(text) })
    }
}

pub fn text(error: impl ToString) -> String {
    error.to_string()
}

/// `select` over the numbers `v` from 0 to `rows`, cut into `files` queries.
pub fn numbered(select: &str, rows: usize, files: usize) -> impl Iterator<Item = String> {
    (0..files).map(move |file| {
        let (from, to) = (rows * file / files, rows * (file + 1) / files);
        format!("SELECT {select} FROM range({from}, {to}) AS numbers(v)")
    })
}

/// Tables on which a wrong plan gives a wrong answer: each key's rows are spread over the files,
/// and some facts hold in one file only.
///
/// | table | rows | |
/// |---|---|---|
/// | `events` | 12,000 | `k` and `g` repeat and have NULLs, `hot` is mostly 7; one file is empty |
/// | `pairs` | 8,000 | `k` is unique, and matches a part of `events.k` |
/// | `kinds` | 30 | `g` matches a part of `events.g` |
/// | `holed` | 6 | its only NULL is in the last file |
/// | `typed` | 900 | a column of each family of types |
pub fn samples() -> Arc<Lake> {
    static SAMPLES: Mutex<Weak<Lake>> = Mutex::new(Weak::new());
    Lake::shared(&SAMPLES, |lake| {
        let events = "v AS id, CASE WHEN v % 97 > 0 THEN v * 7919 % 5003 END AS k,
            CASE WHEN v % 53 > 0 THEN v * 31 % 29 END AS g,
            CASE WHEN v % 10 > 0 THEN 7 ELSE v END AS hot, v * 613 % 2001 - 1000 AS x,
            concat(CASE WHEN v % 3 = 0 THEN 'too long to lie in its view ' END, v % 3001) AS s";
        lake.table("events", 500, numbered(events, 12_000, 4).chain(numbered(events, 0, 1)));
        let pairs = "v * 4099 % 16001 AS k, v % 100 AS y, concat(v * 4099 % 16001, '') AS s";
        lake.table("pairs", 500, numbered(pairs, 8000, 3));
        lake.table("kinds", 5, numbered("v + 15 AS g, concat('kind ', v % 7) AS name", 30, 3));
        lake.table("holed", 5, numbered("nullif(v, 5) AS g", 6, 3));
        let typed = "v AS id,
            CAST(['0.0', '-0.0', 'NaN', NULL, '1.5', 'inf'][v % 6 + 1] AS DOUBLE) AS f,
            nullif(v % 3, 2) = 1 AS b, CAST(v % 11 / 4.0 AS DECIMAL(20, 2)) AS d,
            to_timestamp_micros(v % 5 * 3600000000) AS at, CAST(v % 4 AS DATE) AS day,
            CAST(repeat('b', v % 17) AS BYTEA) AS bytes,
            arrow_cast(concat('word ', v % 13 + v / 300), 'Dictionary(Int32, Utf8)') AS word,
            CASE WHEN v % 9 > 0 THEN range(v % 4) END AS list,
            named_struct('a', v % 5, 't', concat('a text inside a struct ', v % 2)) AS record";
        lake.table("typed", 100, numbered(typed, 900, 3));
    })
}
