//! The settings and functions that a session had when it planned a query, as its tasks need them.
//!
//! Making them copies hundreds of functions' names. So a node keeps those of its last run, which
//! mostly suit the next.

use std::sync::Arc;

use datafusion::execution::TaskContext;
use datafusion::logical_expr::{LogicalPlan, SetVariable, Statement};
use datafusion::prelude::SessionContext;
use flightx_planner::optimizer;
use flightx_planner::settings::Settings;

use super::{Node, RunSpec};
use crate::Result;

pub(crate) struct Context {
    settings: Settings,
    overrides: Vec<(String, String)>,
    pub for_decoding: TaskContext,
}

impl Context {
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
        let (all, (scalar, higher, aggregate, window)) = (&self.for_decoding, Default::default());
        let (id, config) = (all.session_id(), all.session_config().clone());
        TaskContext::new(None, id, config, scalar, higher, aggregate, window, all.runtime_env())
    }
}

impl Node {
    pub async fn context(&self, spec: &RunSpec) -> Result<Arc<Context>> {
        let RunSpec { settings, overrides, .. } = spec;
        let last = self.last_context.lock().clone();
        if let Some(last) = last.filter(|c| (&c.settings, &c.overrides) == (settings, overrides)) {
            return Ok(last);
        }
        // SET also renews the functions that hold a setting, such as the time zone.
        let session = SessionContext::new_with_state(self.resources.state.clone());
        for (variable, value) in overrides.iter().cloned() {
            let set = Statement::SetVariable(SetVariable { variable, value });
            session.execute_logical_plan(LogicalPlan::Statement(set)).await?;
        }
        let mut state = session.state();
        state.config_mut().options_mut().extensions.insert(settings.clone());
        optimizer::configure(state.config_mut().options_mut(), settings.drivers.unwrap_or(1));
        let (settings, overrides) = (settings.clone(), overrides.clone());
        let context = Arc::new(Context { settings, overrides, for_decoding: (&state).into() });
        *self.last_context.lock() = Some(Arc::clone(&context));
        Ok(context)
    }
}
