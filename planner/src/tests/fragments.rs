//! Where a plan is cut, where each fragment may run, and that it can be sent there.

use datafusion::prelude::SessionContext;
use flightx_exchange::internal::Routing;

use super::{nodes, plan, scan_of};
use crate::plan::{FragmentType, Place, Scan};
use crate::{codec, compat};

const GROUPS: &str = "SELECT k, sum(x) FROM big GROUP BY k";

#[test]
fn an_aggregate_is_cut_where_its_rows_are_hashed() {
    let plan = plan(&format!("SET flightx.min_split_size = 0; {GROUPS}"));
    let shape: Vec<_> =
        plan.fragments.iter().map(|it| (it.kind, it.tasks(), it.consumer)).collect();
    use FragmentType::{Hash, Single, Source};
    assert_eq!(shape, [(Single, 1, None), (Hash, 3, Some(0)), (Source, 3, Some(1))]);
    assert_eq!(plan.fragments[2].routing, Routing::Hash);
}

#[test]
fn a_small_scan_has_one_task_and_a_query_without_files_needs_no_worker() {
    assert_eq!(scan_of(&plan("SELECT name FROM small"), "small").tasks(), 1);
    let plan = plan("SELECT value % 3, count(*) FROM range(10) GROUP BY 1");
    assert!(plan.fragments.iter().all(|fragment| fragment.place == Place::Coordinator));
}

#[test]
fn a_scalar_subquery_is_a_phase_before_the_query() {
    let plan = plan("SELECT id FROM big WHERE k = (SELECT sum(k) FROM small)");
    let [first, last] = &plan.phases[..] else { panic!("expected two phases") };
    assert!(first.is_subquery() && first.fragments.contains(&scan_of(&plan, "small").id));
    assert!(!last.is_subquery() && last.fragments.start == 0);
}

#[test]
fn a_fragment_is_sent_with_its_operators_and_without_its_files() {
    let plan = plan(&format!("SET flightx.min_split_size = 0; {GROUPS}"));
    let fragment = scan_of(&plan, "big");
    let bytes = codec::encode(fragment).unwrap();
    assert!(!String::from_utf8_lossy(&bytes).contains("big.parquet"));
    let output = codec::decode(&bytes, &SessionContext::new().task_ctx()).unwrap();
    let mut arrived = Vec::new();
    let mut node = Some(output.plan());
    while let Some(next) = node {
        assert!(Scan::of(&*next).is_none_or(|scan| scan.files().count() == 0));
        arrived.push(compat::name(&next));
        node = next.children().first().map(|child| (*child).clone());
    }
    assert_eq!(arrived, nodes(fragment).iter().map(compat::name).collect::<Vec<_>>());
}
