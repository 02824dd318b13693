//! The `flightx` command. It picks the subcommand and turns its outcome into an exit code; whatever
//! concerns queries, it leaves to the `flightx` library.

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic when nobody reads that.
macro_rules! note {
    ($($argument:tt)*) => {{
        let line = format!($($argument)*) + "\n";
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}

mod allocator;
mod args;
mod commands;
mod demo;
mod failure;
mod inputs;
mod nodes;
mod output;
mod progress;
mod script;
mod session;
mod shell;
mod signals;
mod sql;
mod text;

use tracing_subscriber::EnvFilter;

use crate::args::Command;
use crate::failure::{Failure, Outcome};

fn main() {
    let command = args::parse();
    // Servers bring their own runtimes. This one carries the client's connection and the signals.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let outcome = match &runtime {
        Ok(runtime) => runtime.block_on(run(command)),
        Err(error) => Err(Failure::new(format!("cannot start threads: {error}"))),
    };
    // Dropping the runtime would wait for a thread that may be blocked on a pipe or the keyboard.
    std::process::exit(outcome.map_or_else(|failure| failure.report(), |()| 0));
}

async fn run(command: Command) -> Outcome {
    start_logging(match command {
        Command::Serve(_) | Command::Worker(_) => "warn,flightx=info",
        Command::Sql(_) | Command::Demo(_) => "warn",
    })?;
    allocator::trim_when_quiet();
    match command {
        Command::Demo(args) => demo::run(args).await,
        Command::Sql(args) => sql::run(args).await,
        Command::Serve(args) => nodes::serve(args).await,
        Command::Worker(args) => nodes::work(args).await,
    }
}

fn start_logging(default: &str) -> Outcome {
    let filter = args::environment("FLIGHTX_LOG")?;
    let filter = EnvFilter::try_new(filter.as_deref().unwrap_or(default))
        .map_err(|error| Failure::Usage(format!("FLIGHTX_LOG is not a log filter: {error}")))?;
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(std::io::stderr)
        .init();
    Ok(())
}
