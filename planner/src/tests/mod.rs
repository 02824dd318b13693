//! The planner's rules, each tested on the plans that it makes. Nothing is run here.
//!
//! The tables are real Parquet files, since the rules go by what footers say. `big` has 100,000 rows,
//! and each refers to one of the 100 rows of `small`.

mod compat;
mod fragments;
mod joins;
mod runtime_filters;
mod windows;

use std::sync::{Arc, LazyLock};

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{SessionConfig, SessionContext};
use flightx_tables::{Access, FileTable, ReadAs};
use tokio::runtime::Runtime;

use crate::fragment::{ClusterSize, SendCheck, distribute};
use crate::optimizer;
use crate::plan::{DistributedPlan, Fragment, Plan, Settings};

const TABLES: [(&str, &str); 2] = [
    ("big", "SELECT value AS id, value % 100 AS k, value * 0.5 AS x FROM range(100000)"),
    ("small", "SELECT value AS k, 'name ' || value AS name FROM range(100)"),
];

/// Unoptimised DataFusion needs deep stacks.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().thread_stack_size(64 << 20).build().unwrap()
});

/// Plans the last of `script`'s statements for three workers, after the `SET`s before it.
fn plan(script: &str) -> DistributedPlan {
    let script = script.to_owned();
    RUNTIME.block_on(RUNTIME.spawn(plan_script(script))).unwrap()
}

async fn plan_script(script: String) -> DistributedPlan {
    let config = SessionConfig::new().with_option_extension(Settings::default());
    let state = SessionStateBuilder::new().with_default_features().with_config(config);
    let state = state.with_physical_optimizer_rules(optimizer::rules()).build();
    let (context, folder) = (SessionContext::new_with_state(state), tempfile::tempdir().unwrap());
    for (name, rows) in TABLES {
        let path = format!("{}/{name}.parquet", folder.path().display());
        let copy = SessionContext::new().sql(&format!("COPY ({rows}) TO '{path}'")).await;
        copy.unwrap().collect().await.unwrap();
        let table = FileTable::open(
            &context.state(),
            &Access::unrestricted(),
            name,
            &path,
            ReadAs::Found,
            false,
        )
        .await;
        context.register_table(name, Arc::new(table.unwrap())).unwrap();
    }
    let mut frame = None;
    for statement in script.split(';') {
        frame = Some(context.sql(statement).await.unwrap());
    }
    let query = frame.unwrap().into_optimized_plan().unwrap();
    let cluster = ClusterSize { workers: 3, cores: 2 };
    distribute(context.state(), &query, cluster, Default::default(), SendCheck::Always)
        .await
        .unwrap()
}

fn nodes(fragment: &Fragment) -> Vec<Plan> {
    let mut nodes = Vec::new();
    let visited = fragment.output.clone().plan().apply(|node| {
        nodes.push(Arc::clone(node));
        Ok(TreeNodeRecursion::Continue)
    });
    visited.unwrap();
    nodes
}

/// The fragment that has an operator of type `T`, and that operator.
fn find<T: ExecutionPlan>(plan: &DistributedPlan) -> (&Fragment, Plan) {
    let in_fragment =
        |fragment| Some((fragment, nodes(fragment).into_iter().find(|it| it.is::<T>())?));
    plan.fragments.iter().find_map(in_fragment).expect("the plan has such an operator")
}

/// The fragment that scans `table`.
fn scan_of<'a>(plan: &'a DistributedPlan, table: &str) -> &'a Fragment {
    let scans = |fragment: &&Fragment| {
        let mut splits = fragment.scans.iter().flat_map(|scan| &scan.splits);
        splits.any(|split| split.file().path().filename() == Some(&format!("{table}.parquet")))
    };
    plan.fragments.iter().find(scans).expect("the plan scans the table")
}
