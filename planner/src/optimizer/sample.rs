//! Finds the values that a join's keys have very often, from a few rows of the files that they come from.
//!
//! The keys are followed down to one scan, and computed for the first rows of some of its splits. The outcome
//! is remembered for those versions of the files. Whatever fails here only means that no value is known.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::SystemTime;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{JoinType, Result, ScalarValue};
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig};
use datafusion::datasource::source::DataSource;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::{ProjectionExec, ProjectionExpr, ProjectionExprs};
use datafusion::prelude::SessionConfig;
use flightx_tables::{Split, ready_to_read};
use futures::TryStreamExt;
use futures::future::try_join_all;

use super::order::substituted;
use crate::plan::{Expr, Plan, Scan, Settings};

const SPLITS: usize = 8;
const ROWS_PER_SPLIT: usize = 512;
const MOST_REMEMBERED: usize = 1000;
/// Rarer values are not remembered.
const LEAST_SHARE: f64 = 0.01;

/// Values of the keys, each with its share of the rows.
type Shares = Vec<(Vec<ScalarValue>, f64)>;

static REMEMBERED: LazyLock<Mutex<HashMap<u64, Shares>>> = LazyLock::new(Mutex::default);

/// It blocks on the files, as planning may.
pub(super) fn frequent(
    rows: &Plan,
    keys: Vec<Expr>,
    share: f64,
    settings: &Settings,
) -> Vec<Vec<ScalarValue>> {
    let Some((scan, keys)) = origin(rows, keys) else { return Vec::new() };
    let shares = Scan::of(&**scan).and_then(|scan| remembered(&scan, &keys, settings).ok());
    shares
        .into_iter()
        .flatten()
        .filter(|(_, found)| *found >= share)
        .map(|(values, _)| values)
        .collect()
}

/// The one scan that the keys come from, and the keys as computed from its columns.
fn origin(node: &Plan, keys: Vec<Expr>) -> Option<(&Plan, Vec<Expr>)> {
    let moved = |place: &dyn Fn(usize) -> usize| {
        keys.iter()
            .map(|key| {
                substituted(key, |it| Arc::new(Column::new(it.name(), place(it.index())))).ok()
            })
            .collect::<Option<Vec<_>>>()
    };
    let before =
        |projection: Option<&[usize]>, place: usize| projection.map_or(place, |kept| kept[place]);
    if Scan::of(&**node).is_some() {
        let can_be_named = |key: &Expr| {
            key.data_type(&node.schema()).is_ok_and(|kind| !kind.is_nested() && !kind.is_floating())
        };
        keys.iter().all(|key| can_be_named(key) && !is_volatile(key)).then_some((node, keys))
    } else if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        let keys = keys
            .iter()
            .map(|key| substituted(key, |it| Arc::clone(&projection.expr()[it.index()].expr)).ok());
        origin(projection.input(), keys.collect::<Option<_>>()?)
    } else if let Some(filter) = node.downcast_ref::<FilterExec>() {
        origin(filter.input(), moved(&|place| before(filter.projection().as_deref(), place))?)
    } else {
        let join = node.downcast_ref::<HashJoinExec>()?;
        let projection = join.projection.as_deref();
        let left_width = match join.join_type() {
            JoinType::RightSemi | JoinType::RightAnti => 0,
            JoinType::LeftMark | JoinType::RightMark => return None,
            _ => join.left().schema().fields().len(),
        };
        let places: Vec<_> = keys
            .iter()
            .flat_map(collect_columns)
            .map(|it| before(projection, it.index()))
            .collect();
        match (
            places.iter().all(|place| *place < left_width),
            places.iter().all(|place| *place >= left_width),
        ) {
            (true, _) => origin(join.left(), moved(&|place| before(projection, place))?),
            (_, true) => {
                origin(join.right(), moved(&|place| before(projection, place) - left_width)?)
            }
            _ => None,
        }
    }
}

fn remembered(scan: &Scan, keys: &[Expr], settings: &Settings) -> Result<Shares> {
    let items = keys
        .iter()
        .enumerate()
        .map(|(place, key)| ProjectionExpr::new(Arc::clone(key), place.to_string()));
    let narrow = scan.without_files().try_swapping_with_projection(&ProjectionExprs::new(items))?;
    let Some(narrow) = narrow.as_ref().and_then(|source| source.downcast_ref::<FileScanConfig>())
    else {
        return Ok(Vec::new());
    };
    let mut hasher = DefaultHasher::new();
    (narrow.object_store_url.as_str(), format!("{:?}", narrow.file_source.projection()))
        .hash(&mut hasher);
    scan.files().for_each(|file| {
        (file.path(), file.object_meta.size, &file.object_meta.e_tag).hash(&mut hasher)
    });
    let id = hasher.finish();
    if let Some(known) = REMEMBERED.lock().ok().and_then(|all| all.get(&id).cloned()) {
        return Ok(known);
    }
    let shares =
        count(&futures::executor::block_on(read(narrow, scan.splits(SPLITS)?, settings))?)?;
    if let Ok(mut all) = REMEMBERED.lock() {
        if all.len() >= MOST_REMEMBERED {
            all.clear();
        }
        all.insert(id, shares.clone());
    }
    Ok(shares)
}

/// One batch from each of a few splits, which lie evenly apart.
async fn read(
    scan: &FileScanConfig,
    splits: Vec<Split>,
    settings: &Settings,
) -> Result<Vec<RecordBatch>> {
    let Some(runtime) = settings.runtime.0.clone() else { return Ok(Vec::new()) };
    let config = SessionConfig::new()
        .with_batch_size(ROWS_PER_SPLIT * SPLITS / splits.len().clamp(1, SPLITS));
    let context =
        Arc::new(TaskContext::default().with_runtime(runtime).with_session_config(config));
    let scan = ready_to_read(scan.clone(), &context, SystemTime::now())?;
    let first_rows = async |split: &Split| {
        let mut scan = scan.clone();
        scan.file_groups = vec![FileGroup::new(vec![split.file().clone()])];
        scan.open(0, Arc::clone(&context))?.try_next().await
    };
    let chosen = splits.iter().step_by(splits.len().div_ceil(SPLITS).max(1));
    Ok(try_join_all(chosen.map(first_rows)).await?.into_iter().flatten().collect())
}

/// In sorted files any value fills a batch, so one counts only if several batches have it.
fn count(batches: &[RecordBatch]) -> Result<Shares> {
    let mut counts = HashMap::<Vec<ScalarValue>, (usize, u64)>::new();
    for (number, batch) in batches.iter().enumerate() {
        for row in 0..batch.num_rows() {
            let values =
                batch.columns().iter().map(|column| ScalarValue::try_from_array(column, row));
            let (rows, seen_in) = counts.entry(values.collect::<Result<_>>()?).or_default();
            *rows += 1;
            *seen_in |= 1 << number;
        }
    }
    let all_rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
    let widespread = counts
        .into_iter()
        .filter(|(_, (_, seen_in))| seen_in.count_ones() as usize >= batches.len().min(2));
    let shares = widespread.map(|(values, (rows, _))| (values, rows as f64 / all_rows as f64));
    let mut shares: Shares = shares.filter(|(_, share)| *share >= LEAST_SHARE).collect();
    shares.sort_by(|a, b| b.1.total_cmp(&a.1));
    Ok(shares)
}
