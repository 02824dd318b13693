//! CREATE EXCHANGE: where its homes are, and the query that takes rows to them.
//!
//! That is the statement's own query, with the partitioning added. Uploads get one too, which reads their
//! inlet, unless the coordinator's buffer can route them by itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use flightx_exchange::OutputBuffer;
use flightx_planner::explain::Served;
use flightx_planner::fragment::{Serving, Spread, Target};
use flightx_planner::plan::{Retry, Routing, ServeFrom, Settings, nullable, with_unpacked};
use flightx_sql::{ExchangeRows, ExchangeSpec, OrderKeys, Partitioning};
use flightx_tables::Access;
use futures::FutureExt;

use super::request::Request;
use crate::coordinator::exchanges::{
    ExchangeTable, Named, Uploads, home_routing, is_routed_by_buffer,
};
use crate::coordinator::history::{History, Query};
use crate::coordinator::homes::{HomeSet, Placement};
use crate::coordinator::scheduler::{
    Destination, Dispatcher, Execution, Job, Policy, WORKER_TIMEOUT,
};
use crate::node::Node;
use crate::protocol::HomeSpec;
use crate::{Error, Result};

/// The query never queues, since its readers may be waited for by one that holds a slot. It never runs
/// again as a whole, since they may have had rows.
const POLICY: Policy = Policy { queues: false, may_retry: false };
/// Uploads only pass through here. They wait in the homes.
const MAX_INLET_BYTES: usize = 8 << 20;

/// An exchange that is about to be made, with the SQL session as it was then.
pub(super) struct NewExchange {
    spec: ExchangeSpec,
    placement: Placement,
    state: SessionState,
    access: Access,
    changed_settings: Vec<(String, String)>,
    node: Arc<Node>,
    scheduler: Arc<Dispatcher>,
    history: Arc<History>,
}

impl NewExchange {
    pub async fn new(request: &Request, state: SessionState, spec: ExchangeSpec) -> Result<Self> {
        let statements = &request.statements;
        let default = Settings::of(state.config_options()).serve_from.0 == ServeFrom::Workers;
        // Which reader of a lost home had which shared page could not be told.
        let must_stay = matches!(spec.partitioning, Partitioning::Shared)
            && Settings::of(state.config_options()).retry.0 == Retry::Task;
        let placement = match spec.is_on_workers.unwrap_or(default) && !must_stay {
            true => on_workers(&statements.scheduler, spec.partitions).await?,
            false => Placement::on_coordinator(),
        };
        Ok(Self {
            spec,
            placement,
            state,
            access: request.caller.access.clone(),
            changed_settings: request.caller.session.changed_settings(),
            node: Arc::clone(&statements.node),
            scheduler: Arc::clone(&statements.scheduler),
            history: Arc::clone(&statements.history),
        })
    }

    fn rows(&self) -> ExchangeRows<'_> {
        ExchangeRows { state: &self.state, access: &self.access, spec: &self.spec }
    }

    /// The job that serves the rows of `query`, and the schema that readers get.
    pub async fn plan(&self, query: LogicalPlan) -> Result<(Job, SchemaRef)> {
        self.plan_typed(self.rows().cast(query).await?).await
    }

    async fn plan_typed(&self, query: LogicalPlan) -> Result<(Job, SchemaRef)> {
        let names = Arc::clone(query.schema().inner());
        let spread = match (home_routing(&self.spec, &self.placement), &self.spec.partitioning) {
            (_, Partitioning::Evenly) => Spread::Evenly,
            (Routing::ByNumber, _) => Spread::ByNumber,
            (Routing::Broadcast, _) => Spread::Every,
            _ => Spread::Any,
        };
        let (query, packed) = self.rows().packed(query)?;
        let query = match spread {
            Spread::ByNumber => self.rows().numbered(query, rand::random()).await?,
            _ => flightx_sql::key_places(self.spec.partitioning.keys(), &names).map(|_| query)?,
        };
        let mut logical = flightx_sql::optimize(
            &self.state,
            &query,
            Settings::of(self.state.config_options()).spreads_always(),
        )?;
        let typed = with_unpacked(logical.schema().fields(), packed.clone());
        let fields = names.fields().iter().zip(typed);
        let fields = fields.map(|(named, typed)| typed.as_ref().clone().with_name(named.name()));
        let schema = Schema::new_with_metadata(
            fields.collect::<Vec<_>>(),
            logical.schema().metadata().clone(),
        );

        let mut order = Vec::new();
        if self.placement.count() > 1
            && matches!(spread, Spread::ByNumber | Spread::Evenly)
            && let Some(keys) =
                OrderKeys::of(&logical, "$key")?.filter(|keys| !keys.is_still_sorted)
        {
            let keys =
                if spread == Spread::ByNumber { keys.keep_last_column_last()? } else { keys };
            logical = keys.rows;
            order = keys.options;
        }
        let mut homes = self.placement.planned(&self.spec.name, self.spec.partitions);
        if let Partitioning::Hash(keys) | Partitioning::Range(keys) = &self.spec.partitioning {
            homes.key_columns = flightx_sql::key_places(keys, &names)?;
        }
        let target = Target::Homes(Serving {
            homes,
            spread,
            order,
            packed,
            shown: Some(Box::new(self.shown(&names))),
        });
        let job = Job {
            state: self.state.clone(),
            logical,
            changed_settings: self.changed_settings.clone(),
            target,
        };
        Ok((job, nullable(&schema)))
    }

    fn shown(&self, schema: &Schema) -> Served {
        let ExchangeSpec { name, partitioning, partitions, .. } = &self.spec;
        Served {
            exchange: name.clone(),
            distribution: partitioning.name(),
            partitions: *partitions,
            routing: match partitioning {
                Partitioning::Hash(_) => Routing::Hash,
                _ => home_routing(&self.spec, &self.placement),
            },
            keys: partitioning.keys().to_vec(),
            columns: schema.fields().iter().map(|field| field.name().clone()).collect(),
        }
    }

    /// Returns once the query is planned.
    pub async fn create_with_query(
        self,
        request: &Request,
        query: &Arc<Query>,
        job: Job,
        schema: SchemaRef,
    ) -> Result<Arc<Named>> {
        self.history.settled().await;
        let execution = self.submit(query, job).await?;
        let start = async |named: Arc<Named>| feed(named, schema, execution, query, None).await;
        request.statements.exchanges.create(self.spec, self.placement, None, start).await
    }

    async fn submit(&self, query: &Arc<Query>, job: Job) -> Result<Execution> {
        let mut execution =
            Execution::submit(&self.scheduler, query, Arc::new(job), None, POLICY).await?;
        execution.wait_until_planned().await?;
        Ok(execution)
    }

    pub async fn declared_schema(&self) -> Result<Option<SchemaRef>> {
        Ok(self.rows().declared_schema().await?.map(|schema| nullable(&schema)))
    }

    pub async fn create_for_uploads(
        mut self,
        request: &Request,
        declared: Option<SchemaRef>,
    ) -> Result<Arc<Named>> {
        // Its plan stays on the coordinator, and keeps the order of an upload.
        self.state.config_mut().options_mut().optimizer.enable_round_robin_repartition = false;
        let spec = self.spec.clone();
        let placement = self.placement.clone();
        let disk = self.node.resources.spill.clone();
        let this = Arc::new(self);
        let connect = move |named, schema| Arc::clone(&this).connect(named, schema).boxed();
        let uploads = Uploads::new(Box::new(connect), disk);
        let start = async |named: Arc<Named>| match declared {
            Some(schema) => named.inlet(schema).await.map(drop),
            None => Ok(()),
        };
        request.statements.exchanges.create(spec, placement, Some(uploads), start).await
    }

    /// Returns the buffer for uploads of `schema` to write to.
    async fn connect(
        self: Arc<Self>,
        named: Arc<Named>,
        schema: SchemaRef,
    ) -> Result<OutputBuffer> {
        let no_buffer = || Error::failed("the coordinator has no buffer for the exchange");
        if is_routed_by_buffer(&self.spec, &self.placement) {
            return named.fill(schema).await?.ok_or_else(no_buffer);
        }
        let inlet = self.open_inlet();
        let buffer = inlet.fill(&schema).await?.ok_or_else(no_buffer)?;
        let table = ExchangeTable::new(inlet.placement.planned(&self.spec.name, 1), &schema);
        let this = Arc::clone(&self);
        let planning = async move {
            let scan =
                LogicalPlanBuilder::scan("uploads", provider_as_source(Arc::new(table)), None)?;
            this.plan_typed(scan.build()?).await
        };
        let (job, _) = self.node.resources.on_own_thread(planning).await?;
        let query = self.history.begin("", Instant::now(), false);
        let execution = self.submit(&query, job).await?;
        feed(named, schema, execution, &query, Some(inlet)).await?;
        Ok(buffer)
    }

    fn open_inlet(&self) -> HomeSet {
        let placement = Placement::on_coordinator();
        let spec = HomeSpec {
            id: placement.id,
            name: self.spec.name.clone(),
            partitions: 1,
            index: 0,
            homes: 1,
            routing: Routing::Single,
            keys: Vec::new(),
            buffer_bytes: self.spec.buffer_size.unwrap_or(usize::MAX).min(MAX_INLET_BYTES),
            writers: self.spec.producers,
            retain: false,
            stall_timeout: self.spec.stall_timeout,
        };
        HomeSet::open(&self.node, placement, spec).0
    }
}

/// Waits for workers as long as a query would.
async fn on_workers(scheduler: &Dispatcher, partitions: usize) -> Result<Placement> {
    let began = Instant::now();
    while scheduler.active_workers().is_err() && began.elapsed() < WORKER_TIMEOUT {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(Placement::on(scheduler.active_workers()?, partitions))
}

/// Gives the exchange its buffers, and lets the query run on without whoever made it.
async fn feed(
    named: Arc<Named>,
    schema: SchemaRef,
    execution: Execution,
    query: &Arc<Query>,
    inlet: Option<HomeSet>,
) -> Result<()> {
    let destination = named.fill(schema).await?.map_or(Destination::Nowhere, Destination::Exchange);
    named.feed_from(query, execution.spooled_rows());
    let query = Arc::clone(query);
    tokio::spawn(async move {
        let outcome = execution.run(destination).await;
        query.end(outcome.as_ref().copied());
        let unwanted = Error::cancelled("every reader has left, so the rows are not wanted");
        inlet.inspect(|inlet| inlet.close(outcome.as_ref().err().unwrap_or(&unwanted)));
        outcome.unwrap_or_else(|error| named.fail(&error));
    });
    Ok(())
}
