//! Starts and ends nodes: `flightx serve`, `flightx worker`, and the cluster inside `sql` and `demo`.
//! SIGTERM drains a serving node. Ctrl-C, or any second signal, stops it at once.

use flightx::{Server, ServerBuilder, Worker};

use crate::args::{Input, NodeArgs, Ports, ServeArgs, WorkerArgs};
use crate::failure::{Failure, Outcome};
use crate::inputs::{read_scripts, run_scripts};
use crate::output::Format;
use crate::script::Script;
use crate::session::Session;
use crate::signals::{Interrupts, Terminations, end_of_stdin, until_interrupted, until_terminated};

pub(crate) async fn serve(args: ServeArgs) -> Outcome {
    if args.stop_with_stdin && args.inputs.contains(&Input::Stdin) {
        return Err(Failure::Usage("--stop-with-stdin cannot go with -f -".into()));
    }
    let scripts = read_scripts(args.inputs)?;
    let mut builder = (args.tables.add_to(args.settings.add_to(Server::builder())))
        .listen(&args.listen)
        .workers(args.workers)
        .read_only(args.read_only)
        .node(args.node.options()?.drain_timeout(args.drain_timeout));
    builder = (args.allow_read.iter()).fold(builder, ServerBuilder::allow_read);
    builder = (args.allow_write.iter()).fold(builder, ServerBuilder::allow_write);
    if let Some(url) = &args.advertise {
        builder = builder.advertise(url);
    }
    if let Some(address) = &args.ui {
        builder = builder.ui(address);
    }
    if let Some(file) = &args.query_log {
        builder = builder.query_log(file);
    }
    if let Some(queries) = args.max_queries {
        builder = builder.max_queries(queries);
    }
    if let Some(queries) = args.max_queued {
        builder = builder.max_queued(queries);
    }
    if let Some(time) = args.queue_timeout {
        builder = builder.queue_timeout(time);
    }
    let orphaned = end_of_stdin(args.stop_with_stdin);
    let Some(server) = orphaned.run_until_cancelled(builder.start()).await.transpose()? else {
        return Ok(());
    };
    let serving = async {
        let shutdown = Shutdown::listen()?;
        until_terminated(until_interrupted(prepare(&server, scripts))).await?;
        announce(&server, true);
        shutdown.wait(server.drain()).await;
        Ok(())
    };
    let outcome = orphaned.run_until_cancelled(serving).await;
    server.stop().await;
    outcome.unwrap_or(Ok(()))
}

async fn prepare(server: &Server, scripts: Vec<Script>) -> Outcome {
    if scripts.is_empty() {
        return Ok(());
    }
    let mut session = Session::new(server.client().await?, Format::default());
    run_scripts(&mut session, scripts).await?;
    session.close().await;
    Ok(())
}

pub(crate) async fn work(args: WorkerArgs) -> Outcome {
    let mut builder = Worker::builder(&args.join)
        .listen(&args.listen)
        .node(args.node.options()?.drain_timeout(args.drain_timeout));
    if let Some(url) = &args.advertise {
        builder = builder.advertise(url);
    }
    if let Some(url) = &args.client_url {
        builder = builder.client_url(url);
    }
    let orphaned = end_of_stdin(args.stop_with_stdin);
    let Some(worker) = orphaned.run_until_cancelled(builder.start()).await.transpose()? else {
        return Ok(());
    };
    let working = async {
        let shutdown = Shutdown::listen()?;
        note!("listening on {}", worker.url());
        tokio::select! {
            () = shutdown.wait(worker.drain()) => Ok(()),
            error = worker.refused() => Err(error.into()),
        }
    };
    let outcome = orphaned.run_until_cancelled(working).await;
    worker.stop().await;
    outcome.unwrap_or(Ok(()))
}

/// Runs `work` with a session on a cluster inside this process, and stops the cluster however that
/// ends. The session has its user's own rights.
pub(crate) async fn with_embedded(
    mut builder: ServerBuilder,
    ports: &Ports,
    node: &NodeArgs,
    format: Format,
    work: impl AsyncFnOnce(&mut Session) -> Outcome,
) -> Outcome {
    builder = builder.node(node.options()?).owner_rights(true).private(ports.listen.is_none());
    if let Some(address) = &ports.listen {
        builder = builder.listen(address);
    }
    if let Some(address) = &ports.ui {
        builder = builder.ui(address);
    }
    let server = builder.start().await?;
    let outcome = until_terminated(async {
        announce(&server, ports.listen.is_some());
        work(&mut Session::new(server.client().await?, format)).await
    })
    .await;
    server.stop().await;
    outcome
}

/// Prints the addresses in one write, so that whoever has seen the first can read them all.
fn announce(server: &Server, takes_clients: bool) {
    let url = server.url();
    let lines = [
        takes_clients.then(|| format!("listening on {url}")),
        server.ui_url().map(|url| format!("web UI on {url}")),
        takes_clients.then(|| format!("JDBC URL: {}", jdbc_url(url))),
    ];
    let lines: Vec<_> = lines.into_iter().flatten().collect();
    if !lines.is_empty() {
        note!("{}", lines.join("\n"));
    }
}

/// The JDBC driver assumes TLS unless it is told otherwise.
fn jdbc_url(url: &str) -> String {
    let (scheme, address) = url.split_once("://").unwrap_or(("grpc", url));
    let encrypted = scheme == "grpc+tls";
    format!("jdbc:arrow-flight-sql://{address}?useEncryption={encrypted}")
}

/// Made before a node reports ready, so that a signal sent straight after is not missed.
struct Shutdown {
    interrupts: Interrupts,
    terminations: Terminations,
}

impl Shutdown {
    fn listen() -> Outcome<Self> {
        Ok(Self { interrupts: Interrupts::listen()?, terminations: Terminations::listen()? })
    }

    /// Returns when the node should stop. `drain` is polled only after SIGTERM.
    async fn wait(mut self, drain: impl Future<Output = ()>) {
        tokio::select! {
            () = self.interrupts.next() => return,
            () = self.terminations.next() => {}
        }
        note!("draining; a second signal stops at once");
        tokio::select! {
            () = drain => {}
            () = self.interrupts.next() => {}
            () = self.terminations.next() => {}
        }
    }
}
