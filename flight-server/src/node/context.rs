//! The settings and functions that a SQL session had when it planned a query, as its tasks need them.
//!
//! Every node starts from the same defaults, and is sent only what the session has changed. Making
//! this copies hundreds of functions' names, so a node keeps the last one for the next phase.

use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::{LogicalPlan, SetVariable, Statement};
use datafusion::prelude::SessionContext;
use flightx_planner::optimizer;
use flightx_planner::plan::Settings;

use crate::Result;
use crate::protocol::PhaseSpec;

pub(crate) struct SessionForTasks {
    changed_settings: Vec<(String, String)>,
    drivers: usize,
    pub settings: Settings,
    pub for_decoding: TaskContext,
}

impl SessionForTasks {
    pub(super) async fn new(defaults: &SessionState, spec: &PhaseSpec) -> Result<Self> {
        // SET also renews the functions that hold a setting, such as the time zone.
        let session = SessionContext::new_with_state(defaults.clone());
        for (variable, value) in spec.changed_settings.iter().cloned() {
            let set = Statement::SetVariable(SetVariable { variable, value });
            flightx_sql::apply(&session, LogicalPlan::Statement(set)).await?;
        }
        let mut state = session.state();
        optimizer::configure(state.config_mut().options_mut(), spec.drivers);
        Ok(Self {
            changed_settings: spec.changed_settings.clone(),
            drivers: spec.drivers,
            settings: Settings::of(state.config_options()),
            for_decoding: TaskContext::from(&state),
        })
    }

    pub(super) fn suits(&self, spec: &PhaseSpec) -> bool {
        self.drivers == spec.drivers && self.changed_settings == spec.changed_settings
    }

    /// For the coordinator, where `information_schema` lists the functions.
    pub(super) fn whole(&self) -> TaskContext {
        let all = &self.for_decoding;
        TaskContext::new(
            None,
            all.session_id(),
            all.session_config().clone(),
            all.scalar_functions().clone(),
            all.higher_order_functions().clone(),
            all.aggregate_functions().clone(),
            all.window_functions().clone(),
            all.runtime_env(),
        )
    }

    /// For a decoded plan, which holds the functions that it calls.
    pub(super) fn without_functions(&self) -> TaskContext {
        let all = &self.for_decoding;
        TaskContext::new(
            None,
            all.session_id(),
            all.session_config().clone(),
            Default::default(),
            Default::default(),
            Default::default(),
            Default::default(),
            all.runtime_env(),
        )
    }
}
