//! What the nodes of one process share: threads, the memory pool, the spill folder and DataFusion.
//!
//! There are three kinds of thread. Sockets and heartbeats have one runtime, operators another, and
//! each piece of planning gets a thread of its own. So busy operators never look like a dead worker.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, SendError};
use std::thread;
use std::time::Duration;

use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::prelude::SessionConfig;
use flightx_exchange::SpillStore;
use flightx_exchange::internal::panic_text;
use flightx_functions::Scope;
use flightx_planner::optimizer;
use flightx_planner::plan::Settings;
use flightx_runtime::{ExchangeMemory, Pool, SpillFiles};
use flightx_tables::FooterCache;
use futures::FutureExt;
use futures::future::BoxFuture;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tempfile::TempDir;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::oneshot;
use tokio::task::JoinError;
use tokio_util::sync::CancellationToken;

use crate::security::Tls;
use crate::{Error, NodeOptions, Result};

/// Plans are trees, and much of DataFusion recurses over them. Only pages that are used cost memory.
const STACK_BYTES: usize = 256 << 20;
/// A thread that has read a file or planned a query keeps a heap of its own for as long as it lives.
const SPARE_THREAD_LIFE: Duration = Duration::from_secs(1);
const SMALLEST_MEMORY_LIMIT: usize = 1 << 20;
/// A merge of spilled runs holds several whole batches on each core, so little memory needs small ones.
const BYTES_PER_BATCH_ROW: usize = 32 << 10;
/// The spill files that a merge reads at once. It would otherwise take all the memory that it can get.
const MERGE_FAN_IN: usize = 8;
const SPILL_PREFIX: &str = "flightx-spill-";

/// Dropping it stops every thread and removes the spill folder.
pub(crate) struct Process {
    pub resources: Arc<Resources>,
    runtimes: Vec<Runtime>,
    _spill_dir: (TempDir, Option<File>),
}

pub(crate) struct Resources {
    /// Sockets and heartbeats, which must stay responsive however busy the operators are.
    pub io: Handle,
    pub cpu: Handle,
    /// Only its pool of blocking threads is used. Planning waits for file reads on that of `cpu`, so
    /// in one pool a burst of statements would leave no thread for those reads.
    planning: Handle,
    pub cores: usize,
    pub memory_limit: usize,
    pub exchange_memory: Arc<ExchangeMemory>,
    /// For exchanges. Operators have a quota of their own.
    pub spill: SpillStore,
    pub operator_spill: SpillStore,
    pub tls: Tls,
    /// What every SQL session and every task starts from.
    pub state: SessionState,
}

impl Process {
    pub fn start(options: &NodeOptions) -> Result<Self> {
        options.security.check()?;
        let tls = Tls::load(&options.security)?;
        let memory_limit = options.memory_limit.unwrap_or_else(default_memory_limit);
        if memory_limit < SMALLEST_MEMORY_LIMIT {
            return Err(Error::invalid("the memory limit must be at least 1MiB"));
        }
        let parent = options.spill_dir.clone().unwrap_or_else(std::env::temp_dir);
        let spill_dir = claim_spill_dir(&parent).map_err(|cause| {
            Error::invalid(format!("cannot use the spill folder '{}': {cause}", parent.display()))
        })?;
        let spill_path = spill_dir.0.path();
        let spill_limit = options.spill_limit as u64;
        let operator_spill = SpillStore::new(spill_path, spill_limit);
        let disk = DiskManagerBuilder::default()
            .with_mode(DiskManagerMode::Custom(Arc::new(SpillFiles(operator_spill.clone()))))
            .with_max_spill_merge_fan_in(MERGE_FAN_IN);
        let pool: Arc<dyn MemoryPool> = Arc::new(Pool::new(memory_limit));
        let environment = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::clone(&pool))
            .with_disk_manager_builder(disk)
            .with_object_store_registry(flightx_tables::object_stores())
            .build_arc()?;
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let io = runtime("flightx-io", cores.div_ceil(2))?;
        let cpu = runtime("flightx-cpu", cores)?;
        let planning = runtime("flightx-plan", 1)?;
        let resources = Arc::new(Resources {
            io: io.handle().clone(),
            cpu: cpu.handle().clone(),
            planning: planning.handle().clone(),
            cores,
            memory_limit,
            exchange_memory: ExchangeMemory::new(&pool),
            spill: SpillStore::new(spill_path, spill_limit),
            operator_spill,
            tls,
            state: default_state(environment, memory_limit, cores),
        });
        Ok(Self { resources, runtimes: vec![planning, cpu, io], _spill_dir: spill_dir })
    }
}

/// DataFusion with flightx's functions, rules and settings, and an empty catalog.
fn default_state(environment: Arc<RuntimeEnv>, memory_limit: usize, cores: usize) -> SessionState {
    let mut config = SessionConfig::new()
        .with_option_extension(Settings::default())
        .with_extension(Arc::new(FooterCache::default()));
    optimizer::set_defaults(config.options_mut(), memory_limit);
    let batch_rows = (memory_limit / cores / BYTES_PER_BATCH_ROW).max(256).min(config.batch_size());
    let builder = SessionStateBuilder::new().with_runtime_env(environment);
    let state = flightx_sql::with_language(builder, config.with_batch_size(batch_rows))
        .with_physical_optimizer_rules(optimizer::rules())
        .build();
    #[cfg(test)]
    let state = crate::tests::with_explode(state);
    state
}

impl Drop for Process {
    fn drop(&mut self) {
        self.runtimes.drain(..).for_each(retire);
    }
}

/// Stops `runtime` without waiting, by leaving it to a thread that joins its threads. tokio's
/// `shutdown_background` detaches them just as they exit, and glibc's `pthread_detach` can then
/// read a stack that is gone. For the same reason, this thread is detached before it can end.
fn retire(runtime: Runtime) {
    let (send, receive) = mpsc::channel::<Runtime>();
    drop(thread::Builder::new().spawn(move || drop(receive.recv())));
    send.send(runtime).unwrap_or_else(|SendError(runtime)| runtime.shutdown_background());
}

/// Both methods box their work, so that tokio's machinery is compiled once and not for every caller.
impl Resources {
    /// Runs `work` where the sockets are. It goes on if this future is dropped.
    pub async fn on_io<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (work, outcome) = with_outcome(work);
        self.io.spawn(work).await.map_err(lost)?;
        outcome.await.map_err(|_| Error::stopping())?
    }

    /// Runs `work` on a thread of its own, so that planning neither waits for operators nor holds
    /// up the sockets. Dropping this future stops it when it next waits, or asks its [`Scope`].
    pub async fn on_own_thread<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (work, outcome) = with_outcome(work);
        self.block_a_thread_on(work).await?;
        outcome.await.map_err(|_| Error::stopping())?
    }

    async fn block_a_thread_on(&self, work: BoxFuture<'static, ()>) -> Result<()> {
        let wanted = CancellationToken::new();
        let _guard = wanted.clone().drop_guard();
        let cpu = self.cpu.clone();
        let token = wanted.clone();
        let scope = Scope {
            is_wanted: Arc::new(move || !token.is_cancelled()),
            largest_value_bytes: self.memory_limit,
        };
        let thread = self
            .planning
            .spawn_blocking(move || scope.run(|| cpu.block_on(wanted.run_until_cancelled(work))));
        thread.await.map(drop).map_err(lost)
    }
}

fn with_outcome<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> (BoxFuture<'static, ()>, oneshot::Receiver<T>) {
    let (send, outcome) = oneshot::channel();
    (work.map(|done| drop(send.send(done))).boxed(), outcome)
}

fn lost(error: JoinError) -> Error {
    match error.try_into_panic() {
        Ok(panic) => Error::failed(format!("internal error: {}", panic_text(&*panic))),
        Err(_) => Error::stopping(),
    }
}

fn runtime(name: &str, threads: usize) -> Result<Runtime> {
    let mut builder = Builder::new_multi_thread();
    builder.thread_name(name).worker_threads(threads).thread_stack_size(STACK_BYTES).enable_all();
    builder.thread_keep_alive(SPARE_THREAD_LIFE);
    builder.build().map_err(|cause| Error::failed(format!("cannot start threads: {cause}")))
}

/// The cgroup of this process may lie below the one that is mounted, as under systemd.
fn default_memory_limit() -> usize {
    let known = System::new().map(|mut system| {
        system.refresh_memory();
        let own = sysinfo::Pid::from_u32(std::process::id());
        system.refresh_processes_specifics(
            ProcessesToUpdate::Some(&[own]),
            false,
            ProcessRefreshKind::nothing(),
        );
        let own_limits = system.process(own).and_then(sysinfo::Process::cgroup_limits);
        let [root, own] =
            [system.cgroup_limits(), own_limits].map(|limits| limits.map(|it| it.total_memory));
        [Some(system.total_memory()), root, own]
    });
    let known = known.into_iter().flatten().flatten().filter(|all| *all > 0);
    usize::try_from(known.min().unwrap_or(4 << 30) / 5 * 3).unwrap_or(usize::MAX)
}

/// Makes this process's folder, and removes those whose process is gone. A folder is in use while
/// it is locked, and the system releases a lock however its holder ends.
fn claim_spill_dir(parent: &Path) -> std::io::Result<(TempDir, Option<File>)> {
    let locked = |dir: &Path| File::open(dir).ok().filter(|dir| dir.try_lock().is_ok());
    fs::create_dir_all(parent)?;
    for entry in fs::read_dir(parent)?.flatten() {
        let is_ours = entry.file_name().to_string_lossy().starts_with(SPILL_PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_dir());
        if let Some(_lock) = is_ours.then(|| locked(&entry.path())).flatten() {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    loop {
        let dir = builder.prefix(SPILL_PREFIX).tempdir_in(parent)?;
        let lock = File::open(dir.path()).ok().filter(|dir| dir.lock().is_ok());
        // A process that started at the same moment may have taken it for abandoned.
        if dir.path().exists() {
            return Ok((dir, lock));
        }
    }
}
