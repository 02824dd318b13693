//! Cuts a placed plan into fragments, at each remote exchange.
//!
//! Until here, a `RemoteSource` has its producer's `Output` as its input. The cut makes a fragment of
//! that input, and leaves the source with only the fragment's id. It also notes what the scheduler
//! must know of each fragment: its sources, its splits and its runtime filters.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err, internal_err, plan_err};
use datafusion::execution::TaskContext;

use crate::codec;
use crate::plan::{
    FilterSpec, Fragment, FragmentType, Homes, Op, Place, Plan, Scan, ScanSplits, Step,
};

pub(super) struct Cutter {
    /// By id.
    fragments: Vec<Fragment>,
    /// With this, each fragment is checked to survive being sent.
    decoding: Option<TaskContext>,
    /// By shared subplan, the fragment that keeps its rows.
    keepers: HashMap<usize, usize>,
    /// Each shared subplan, with a fragment that reads it.
    readers: Vec<(usize, usize)>,
    /// Whether a fragment that must run on certain nodes cannot be sent there.
    pub is_stuck: bool,
    /// The exchanges whose rows the query uses up.
    pub consumed: Vec<Option<u64>>,
}

impl Cutter {
    pub fn new(decoding: Option<TaskContext>) -> Self {
        Self {
            fragments: Vec::new(),
            decoding,
            keepers: HashMap::new(),
            readers: Vec::new(),
            is_stuck: false,
            consumed: Vec::new(),
        }
    }

    /// Gives each reader of kept rows the tasks of their keeper, and so the same nodes. It goes row by
    /// row, so any place suits it.
    pub fn finish(mut self) -> Result<Vec<Fragment>> {
        // A reader may itself keep a later subplan.
        self.readers.sort_unstable();
        for (subplan, reader) in self.readers {
            let keeper = self
                .keepers
                .get(&subplan)
                .ok_or_else(|| internal_datafusion_err!("no rows are kept"))?;
            self.fragments[reader].place = self.fragments[*keeper].place;
            self.fragments[reader].keeper = Some(*keeper);
            self.fragments[reader].reads_subplan = Some(subplan);
        }
        Ok(self.fragments)
    }

    /// Returns the ids of the new fragments. The first is that of `root`.
    pub fn cut_tree(&mut self, root: Step) -> Result<Range<usize>> {
        let first = self.fragments.len();
        self.cut(root, None)?;
        Ok(first..self.fragments.len())
    }

    /// Makes a fragment of `output`, and then of each producer below it. Returns its id.
    fn cut(&mut self, output: Step, consumer: Option<usize>) -> Result<usize> {
        let Op::Output { routing, place } = output.op else {
            return internal_err!("a fragment must end in an output");
        };
        let id = self.fragments.len();
        let body = Arc::clone(output.input()?);
        self.fragments.push(Fragment {
            id,
            kind: FragmentType::Single,
            place,
            workers: Vec::new(),
            routing,
            consumer,
            sources: Vec::new(),
            scans: Vec::new(),
            builds_filters: Vec::new(),
            uses_filters: Vec::new(),
            is_kept: false,
            keeper: None,
            reads_subplan: None,
            output,
        });
        let body = body.transform_down(|node| self.visit(node, id)).data()?;

        let fragment = &mut self.fragments[id];
        fragment.output.input = Some(body);
        if let Some(context) = &self.decoding
            && fragment.place != Place::Coordinator
            && !codec::can_send(fragment, context)
        {
            let reads_kept_rows = self.readers.iter().any(|(_, reader)| *reader == id);
            self.is_stuck |= reads_kept_rows || !fragment.workers.is_empty();
            fragment.place = Place::Coordinator;
        }
        if fragment.kind == FragmentType::Single && matches!(fragment.place, Place::Spread(_)) {
            fragment.kind = FragmentType::Hash;
        }
        Ok(id)
    }

    /// Notes what `node` means for fragment `id`, and cuts below it if it is a remote source.
    fn visit(&mut self, node: Plan, id: usize) -> Result<Transformed<Plan>> {
        let fragment = &mut self.fragments[id];
        if Scan::of(&*node).is_some() {
            fragment.kind = FragmentType::Source;
        }
        let Some(step) = node.downcast_ref::<Step>() else { return Ok(Transformed::no(node)) };
        let ids = |filters: &[FilterSpec]| filters.iter().map(|f| f.id).collect::<Vec<_>>();
        match &step.op {
            Op::CollectKeys { filters } => fragment.builds_filters.extend(ids(filters)),
            Op::RuntimeFilter { filters } => fragment.uses_filters.extend(ids(filters)),
            Op::TableScan { id } => {
                let splits = step.scan()?.splits(fragment.tasks())?;
                fragment.scans.push(ScanSplits { id: *id, splits });
            }
            Op::KeepRows { id: subplan } => {
                fragment.is_kept = true;
                self.keepers.insert(*subplan, id);
            }
            Op::KeptRows { id: subplan } => self.readers.push((*subplan, id)),
            Op::Serve { homes } => pin(fragment, homes),
            Op::ExchangeScan { homes, consumes: true, .. } if self.consumed.contains(&homes.id) => {
                return plan_err!(
                    "the query reads the exchange '{}' twice, and reading uses its rows up; read it \
                     in a MATERIALIZED CTE, or create it with retain = true",
                    homes.name
                );
            }
            Op::ExchangeScan { homes, consumes, .. } => {
                self.consumed.extend(consumes.then_some(homes.id));
                fragment.kind = FragmentType::Source;
                pin(fragment, homes);
            }
            Op::RemoteSource { .. } | Op::RemoteMerge { .. } => {
                let source = self.detach(step.clone(), id)?;
                return Ok(Transformed::new(source.plan(), true, TreeNodeRecursion::Jump));
            }
            Op::Output { .. }
            | Op::LocalExchange { .. }
            | Op::ForgetOrder
            | Op::Deal { .. }
            | Op::Unpack { .. }
            | Op::TableWriter { .. } => {}
        }
        Ok(Transformed::no(node))
    }

    /// Makes a fragment of the producer below `source`, which is in fragment `consumer`.
    fn detach(&mut self, mut source: Step, consumer: usize) -> Result<Step> {
        let producer = source.input.take();
        let producer = producer.as_ref().and_then(|plan| plan.downcast_ref::<Step>());
        let producer = producer.ok_or_else(|| internal_datafusion_err!("no producer"))?;
        let id = self.cut(producer.clone(), Some(consumer))?;
        if let Op::RemoteSource { fragment, .. } | Op::RemoteMerge { fragment, .. } = &mut source.op
        {
            *fragment = id;
        }
        self.fragments[consumer].sources.push(id);
        Ok(source)
    }
}

fn pin(fragment: &mut Fragment, homes: &Homes) {
    fragment.place = homes.place();
    fragment.workers = homes.workers.iter().map(|(number, _)| *number).collect();
}
