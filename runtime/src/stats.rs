//! Reads the figures of a task's operators, in the order that EXPLAIN prints them.
//!
//! flightx's own steps count for themselves, and DataFusion's operators have metrics.

use datafusion::physical_plan::metrics::MetricsSet;
use flightx_planner::compat::{name, shown, shown_inputs};
use flightx_planner::plan::{OperatorStats, Plan, Step};

use crate::compat;

pub(crate) fn of_metrics(metrics: &MetricsSet) -> OperatorStats {
    let nanos = compat::scan_nanos(metrics).or(metrics.elapsed_compute()).unwrap_or(0);
    OperatorStats {
        rows: metrics.output_rows().unwrap_or(0) as u64,
        cpu_ms: nanos as f64 / 1e6,
        spilled_bytes: metrics.spilled_bytes().unwrap_or(0) as u64,
        ..OperatorStats::default()
    }
}

pub(crate) fn of_operators(plan: &Plan) -> Vec<OperatorStats> {
    let mut all = Vec::new();
    let mut pending = vec![shown(plan)];
    while let Some(node) = pending.pop() {
        let stats = match node.downcast_ref::<Step>().and_then(|step| step.runner.as_ref()) {
            Some(runner) => runner.stats(),
            None => match node.metrics() {
                Some(metrics) => of_metrics(&metrics),
                None => OperatorStats { unmetered: true, ..OperatorStats::default() },
            },
        };
        all.push(OperatorStats { name: name(node), ..stats });
        pending.extend(shown_inputs(node).into_iter().rev());
    }
    all
}
