//! Makes a decoded plan runnable: each step gets its runner, and each operator a guard.
//!
//! Whatever lies below an operator that the planner does not understand, such as a recursive query,
//! is left as DataFusion made it.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::{Result, internal_datafusion_err, internal_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::NestedLoopJoinExec;
use flightx_planner::compat::file_scan;
use flightx_planner::plan::{Op, Plan, Runner, Step, is_understood};

use crate::operators::{
    CollectKeys, Deal, ExchangeScan, KeepRows, KeptRows, LocalExchange, RemoteSource,
    RuntimeFilter, Serve, TableScan, TableWriter, Unpack, clustered, decimals, grouping_sets,
    guard, hash_join, key_sort, like, range_join, running, window,
};
use crate::resources::TaskResources;
use crate::spool::SpoolInput;

pub(crate) struct Binder<'a> {
    resources: &'a Arc<TaskResources>,
    context: &'a TaskContext,
    /// Of all steps so far, each after those below it.
    pub runners: Vec<Arc<dyn Runner>>,
    /// The scans that wait for splits, by id.
    pub scans: HashMap<usize, Arc<TableScan>>,
    /// The steps that wait for pages of the spool, by the fragment that they read.
    pub inputs: HashMap<usize, Arc<SpoolInput>>,
}

impl<'a> Binder<'a> {
    pub fn new(resources: &'a Arc<TaskResources>, context: &'a TaskContext) -> Self {
        Self {
            resources,
            context,
            runners: Vec::new(),
            scans: HashMap::new(),
            inputs: HashMap::new(),
        }
    }

    pub fn bind(&mut self, node: &Plan) -> Result<Plan> {
        let first_below = self.runners.len();
        let bound = if let Some(step) = node.downcast_ref::<Step>() {
            self.step(step)?
        } else if is_understood(node) {
            let children = node.children().into_iter().map(|child| self.bind(child));
            let children = children.collect::<Result<_>>()?;
            self.in_own_way(replace_children_if_necessary(Arc::clone(node), children)?)?
        } else if let Some(files) = file_scan(node) {
            // It promises an order, and so has kept its files.
            let scan = TableScan::of_own_files(self.resources, self.context, files)?;
            let mut step = Step::over(Op::TableScan { id: 0 }, Vec::new(), Arc::clone(node));
            step.runner = Some(Arc::new(scan));
            step.plan()
        } else if node.children().is_empty() {
            Arc::clone(node)
        } else {
            return Ok(Arc::clone(node));
        };
        Ok(guard::over(bound, self.runners[first_below..].to_vec()))
    }

    /// Each of these leaves all operators but one kind as they are.
    fn in_own_way(&self, operator: Plan) -> Result<Plan> {
        if operator.is::<NestedLoopJoinExec>() {
            return range_join::sorted(operator);
        }
        let operator = key_sort::by_places(self.resources, like::by_pieces(operator)?);
        let operator = hash_join::spilling(self.resources, operator)?;
        let operator = window::spilling(self.resources, operator)?;
        let operator =
            decimals::in_64_bits(running::in_one_pass(operator), clustered::in_stretches)?;
        grouping_sets::from_finest(operator)
    }

    fn step(&mut self, original: &Step) -> Result<Plan> {
        let mut step = original.clone();
        if !matches!(step.op, Op::TableScan { .. }) {
            step.input = original.input.as_ref().map(|input| self.bind(input)).transpose()?;
        }
        step.runner = self.runner(&step)?;
        self.runners.extend(step.runner.clone());
        Ok(step.plan())
    }

    fn runner(&mut self, step: &Step) -> Result<Option<Arc<dyn Runner>>> {
        let resources = self.resources;
        if let Some(spool) = &resources.setup.spool
            && let Some(fragment) =
                step.source().or(spool.keeper.filter(|_| matches!(step.op, Op::KeptRows { .. })))
        {
            let input = Arc::new(SpoolInput::new(resources, &spool.folder, step, fragment)?);
            self.inputs.insert(fragment, Arc::clone(&input));
            return Ok(Some(input));
        }
        let keyed =
            |filters: &[_]| filters.iter().copied().zip(step.exprs.iter().cloned()).collect();
        Ok(Some(match &step.op {
            Op::TableScan { id } => {
                let scan = TableScan::of_splits(resources, self.context, *id, &step.scan()?)?;
                let scan = Arc::new(scan);
                self.scans.insert(*id, Arc::clone(&scan));
                scan
            }
            Op::RuntimeFilter { filters } => {
                Arc::new(RuntimeFilter::new(resources, self.scan_below(step)?, keyed(filters)))
            }
            Op::CollectKeys { filters } => {
                Arc::new(CollectKeys::new(resources, Arc::clone(step.input()?), keyed(filters)))
            }
            Op::RemoteSource { .. } | Op::RemoteMerge { .. } => {
                Arc::new(RemoteSource::new(resources, step))
            }
            Op::LocalExchange { routing } => {
                Arc::new(LocalExchange::new(resources, step, *routing)?)
            }
            Op::TableWriter { spec } => Arc::new(TableWriter::new(resources, step, spec)?),
            Op::KeepRows { id } => Arc::new(KeepRows::new(resources, step, *id)?),
            Op::KeptRows { id } => Arc::new(KeptRows::new(resources, step, *id)),
            Op::Deal { partitions } => Arc::new(Deal::new(resources, step, *partitions)?),
            Op::Unpack { places } => Arc::new(Unpack::new(step, places)?),
            Op::Serve { homes } => Arc::new(Serve::new(resources, step, homes)?),
            Op::ExchangeScan { homes, columns, .. } => {
                Arc::new(ExchangeScan::new(resources, step, homes, columns)?)
            }
            Op::ForgetOrder => return Ok(None),
            Op::Output { .. } => return internal_err!("an output is inside a fragment"),
        }))
    }

    fn scan_below(&self, filter: &Step) -> Result<Arc<TableScan>> {
        let scan = match filter.input()?.downcast_ref::<Step>().map(|step| &step.op) {
            Some(Op::TableScan { id }) => self.scans.get(id).cloned(),
            _ => None,
        };
        scan.ok_or_else(|| internal_datafusion_err!("a runtime filter is not over a scan"))
    }
}
