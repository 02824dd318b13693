//! Takes one probe batch of a range join through its candidates, a batch of pairs at a time.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, AsArray, BooleanArray, RecordBatch, UInt32Array, new_null_array,
};
use datafusion::arrow::compute::{filter, take};
use datafusion::common::{JoinSide, JoinType, Result};
use datafusion::physical_plan::metrics::BaselineMetrics;
use flightx_exchange::internal::conform;
use flightx_planner::plan::nullable;

use super::RangeJoin;
use super::index::Index;
use crate::turns;

pub(super) struct Probing {
    join: Arc<RangeJoin>,
    index: Arc<Index>,
    metrics: BaselineMetrics,
    batch_rows: usize,
    rows: RecordBatch,
    runs: Vec<Range<usize>>,
    next_row: usize,
    is_matched: Vec<bool>,
}

impl Probing {
    pub fn new(
        join: Arc<RangeJoin>,
        index: Arc<Index>,
        rows: RecordBatch,
        metrics: BaselineMetrics,
        batch_rows: usize,
    ) -> Result<Self> {
        let keys = [&join.at_most, &join.at_least].map(|it| it.as_ref().map(|(_, key)| key));
        let runs = index.candidates(&rows, keys)?;
        let is_matched = vec![false; rows.num_rows()];
        Ok(Self { join, index, metrics, batch_rows, rows, runs, next_row: 0, is_matched })
    }

    pub async fn next(probing: Option<Self>) -> Result<Option<(RecordBatch, Option<Self>)>> {
        let Some(mut this) = probing else { return Ok(None) };
        turns::give_way().await;
        let metrics = this.metrics.clone();
        let _timer = metrics.elapsed_compute().timer();
        let is_last = this.next_row == this.runs.len();
        let (build, probe) = if is_last { this.leftovers() } else { this.matches()? };
        let rows = this.output(&build, &probe)?;
        metrics.record_output(rows.num_rows());
        Ok(Some((rows, (!is_last).then_some(this))))
    }

    fn makes_pairs(&self) -> bool {
        matches!(self.join.kind, JoinType::Inner | JoinType::Right)
    }

    /// The pairs to emit, of the next candidates.
    fn matches(&mut self) -> Result<(UInt32Array, UInt32Array)> {
        let (mut build, mut probe) = (Vec::new(), Vec::new());
        while self.next_row < self.runs.len() && build.len() < self.batch_rows {
            let is_settled = !self.makes_pairs() && self.is_matched[self.next_row];
            let run = &mut self.runs[self.next_row];
            let taken = if is_settled { 0 } else { run.len().min(self.batch_rows - build.len()) };
            build.extend_from_slice(&self.index.order[run.start.min(run.end)..][..taken]);
            probe.resize(build.len(), self.next_row as u32);
            run.start += taken;
            self.next_row += usize::from(is_settled || run.start >= run.end);
        }
        let (build, probe) = (UInt32Array::from(build), UInt32Array::from(probe));
        let condition = &self.join.condition;
        let columns = condition.column_indices().iter().map(|place| match place.side {
            JoinSide::Left => take(self.index.rows.column(place.index), &build, None),
            _ => take(self.rows.column(place.index), &probe, None),
        });
        let pairs = conform(
            &columns.collect::<Result<Vec<_>, _>>()?,
            build.len(),
            &nullable(condition.schema()),
        )?;
        let passes = condition.expression().evaluate(&pairs)?.into_array(build.len())?;
        let passes: &BooleanArray = passes.as_boolean();
        let [build, probe] = [filter(&build, passes)?, filter(&probe, passes)?]
            .map(|rows| rows.as_primitive().clone());
        let probe: UInt32Array = probe;
        probe.values().iter().for_each(|row| self.is_matched[*row as usize] = true);
        Ok(if self.makes_pairs() { (build, probe) } else { (build.slice(0, 0), probe.slice(0, 0)) })
    }

    /// The probe rows to emit for having, or not having, a match.
    fn leftovers(&self) -> (UInt32Array, UInt32Array) {
        let is_emitted = |row: &usize| {
            self.join.kind != JoinType::Inner
                && self.is_matched[*row] == (self.join.kind == JoinType::RightSemi)
        };
        let probe = UInt32Array::from_iter_values(
            (0..self.runs.len()).filter(is_emitted).map(|row| row as u32),
        );
        (UInt32Array::new_null(probe.len()), probe)
    }

    fn output(&self, build: &UInt32Array, probe: &UInt32Array) -> Result<RecordBatch> {
        let built = if self.makes_pairs() { self.index.rows.columns() } else { &[] };
        let column = |place: usize| match built.get(place) {
            Some(column) if column.is_empty() => {
                Ok(new_null_array(column.data_type(), build.len()))
            }
            Some(column) => take(column, build, None),
            None => take(self.rows.column(place - built.len()), probe, None),
        };
        let places = (0..self.join.schema.fields().len())
            .map(|place| self.join.shown.as_ref().map_or(place, |shown| shown[place]));
        Ok(conform(
            &places.map(column).collect::<Result<Vec<_>, _>>()?,
            probe.len(),
            &self.join.schema,
        )?)
    }
}
