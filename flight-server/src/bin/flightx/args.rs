//! The command line and the environment, checked and turned into the library's options. Wrong usage
//! ends the process with exit code 2 before anything has started.

use std::env::{self, VarError};
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use flightx::{NodeOptions, Security, ServerBuilder};

use crate::failure::{Failure, Outcome};
use crate::output::Format;

const ENVIRONMENT: &str = "\
Environment:
  FLIGHTX_TOKEN          The bearer token of clients and of the web UI
  FLIGHTX_CLUSTER_TOKEN  The token that nodes show each other
  FLIGHTX_LOG            What to log, such as `debug` or `flightx=trace`";

const SQL_EXAMPLES: &str = "\
Examples:
  flightx sql trips.parquet
  flightx sql -c \"SELECT count(*) FROM 'lake/**/*.parquet'\"
  flightx sql --data lake -f report.sql --format csv > report.csv
  flightx sql --connect grpc://127.0.0.1:50051";

/// Distributed SQL over Parquet, on an Arrow Flight exchange
#[derive(Parser)]
#[command(name = "flightx", version, max_term_width = 100, after_help = ENVIRONMENT)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Generate TPC-H data and watch three queries run on three workers
    Demo(DemoArgs),
    /// Run SQL, or open the shell, on a cluster of its own or on a server
    #[command(after_help = SQL_EXAMPLES)]
    Sql(SqlArgs),
    /// Start a coordinator that serves Flight SQL and plain Flight
    #[command(after_help = ENVIRONMENT)]
    Serve(ServeArgs),
    /// Start a worker and join a coordinator
    #[command(after_help = ENVIRONMENT)]
    Worker(WorkerArgs),
}

#[derive(Args)]
pub(crate) struct DemoArgs {
    /// TPC-H scale factor; 1 is six million line items
    #[arg(long, default_value_t = 0.1, value_parser = scale)]
    pub(crate) scale: f64,
    /// The folder for the data [default: one per scale in your cache folder]
    #[arg(long)]
    pub(crate) dir: Option<PathBuf>,
    /// Make the data, print its folder and exit
    #[arg(long, conflicts_with_all = ["listen", "ui"])]
    pub(crate) generate_only: bool,
    #[command(flatten)]
    pub(crate) ports: Ports,
    #[command(flatten)]
    pub(crate) node: NodeArgs,
}

#[derive(Args)]
pub(crate) struct SqlArgs {
    /// Files or folders of Parquet, Delta Lake, CSV or JSON; each becomes a table named after it
    #[arg(value_name = "FILE", value_parser = data_file)]
    pub(crate) files: Vec<String>,
    /// Run these statements; repeats, and runs in order with -f
    #[arg(short, long, value_name = "SQL", allow_hyphen_values = true)]
    command: Vec<String>,
    /// Run the statements of a file, or of standard input for `-`; repeats
    #[arg(short, long, value_name = "FILE")]
    file: Vec<PathBuf>,
    /// `-c` and `-f` together, in the order of the command line.
    #[arg(skip)]
    pub(crate) inputs: Vec<Input>,
    /// How to print results
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub(crate) format: Format,
    /// Workers to start inside this process
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = workers)]
    pub(crate) workers: usize,
    /// Use the server at grpc://HOST:PORT and start no cluster
    #[arg(long, value_name = "URL", conflicts_with_all = [
        "files", "data", "table", "set", "spool", "workers", "listen", "ui",
        "memory_limit", "spill_dir", "spill_limit",
    ])]
    pub(crate) connect: Option<String>,
    #[command(flatten)]
    pub(crate) ports: Ports,
    #[command(flatten)]
    pub(crate) tables: Tables,
    #[command(flatten)]
    pub(crate) settings: Settings,
    #[command(flatten)]
    pub(crate) node: NodeArgs,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Input {
    Sql(String),
    File(PathBuf),
    Stdin,
}

#[derive(Args)]
pub(crate) struct ServeArgs {
    /// Where to serve clients and workers; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50051")]
    pub(crate) listen: String,
    /// The grpc://HOST:PORT at which others reach this node, if not where it listens
    #[arg(long, value_name = "URL")]
    pub(crate) advertise: Option<String>,
    /// Serve the web UI [without a value: 127.0.0.1:8080]
    #[arg(long, value_name = "HOST:PORT", num_args = 0..=1, default_missing_value = "127.0.0.1:8080")]
    pub(crate) ui: Option<String>,
    /// Workers to start inside this process; 0 waits for workers to join
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = workers)]
    pub(crate) workers: usize,
    /// Run these statements before reporting ready; repeats, and runs in order with -f
    #[arg(short, long, value_name = "SQL", allow_hyphen_values = true)]
    command: Vec<String>,
    /// Run the statements of a file before reporting ready; repeats
    #[arg(short, long, value_name = "FILE")]
    file: Vec<PathBuf>,
    /// `-c` and `-f` together, in the order of the command line.
    #[arg(skip)]
    pub(crate) inputs: Vec<Input>,
    /// Queries that may run at once
    #[arg(long, value_name = "N", value_parser = positive)]
    pub(crate) max_queries: Option<usize>,
    /// Queries that may wait for their turn
    #[arg(long, value_name = "N")]
    pub(crate) max_queued: Option<usize>,
    /// How long a query may wait for its turn, such as 90s
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) queue_timeout: Option<Duration>,
    /// Append a line of JSON to this file for each query that ends
    #[arg(long, value_name = "FILE")]
    pub(crate) query_log: Option<PathBuf>,
    /// How long running queries may go on after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    pub(crate) drain_timeout: Duration,
    /// Stop when standard input ends, as a pipe does when the program that holds it is gone
    #[arg(long)]
    pub(crate) stop_with_stdin: bool,
    #[command(flatten)]
    pub(crate) tables: Tables,
    #[command(flatten)]
    pub(crate) settings: Settings,
    /// Let clients change no table, view or file; temporary tables and exchanges are allowed
    #[arg(long, help_heading = "Tables")]
    pub(crate) read_only: bool,
    /// Let clients' SQL read under this path, as well as under the tables; repeats
    #[arg(long, value_name = "PATH", help_heading = "Tables")]
    pub(crate) allow_read: Vec<String>,
    /// Let clients' SQL write under this path; repeats
    #[arg(long, value_name = "PATH", help_heading = "Tables")]
    pub(crate) allow_write: Vec<String>,
    #[command(flatten)]
    pub(crate) node: NodeArgs,
}

#[derive(Args)]
pub(crate) struct WorkerArgs {
    /// The coordinator's grpc://HOST:PORT
    #[arg(long, value_name = "URL")]
    pub(crate) join: String,
    /// Where to serve the other nodes; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:0")]
    pub(crate) listen: String,
    /// The grpc://HOST:PORT at which others reach this node, if not where it listens
    #[arg(long, value_name = "URL")]
    pub(crate) advertise: Option<String>,
    /// The grpc://HOST:PORT at which clients reach this worker, if not where the other nodes do
    #[arg(long, value_name = "URL")]
    pub(crate) client_url: Option<String>,
    /// How long running tasks, and the readers of its partitions, may go on after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    pub(crate) drain_timeout: Duration,
    /// Stop when standard input ends, as a pipe does when the program that holds it is gone
    #[arg(long)]
    pub(crate) stop_with_stdin: bool,
    #[command(flatten)]
    pub(crate) node: NodeArgs,
}

/// What an embedded cluster opens to others.
#[derive(Args)]
pub(crate) struct Ports {
    /// Let Flight clients connect here; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT")]
    pub(crate) listen: Option<String>,
    /// Serve the web UI [without a value: 127.0.0.1:8080]
    #[arg(long, value_name = "HOST:PORT", num_args = 0..=1, default_missing_value = "127.0.0.1:8080")]
    pub(crate) ui: Option<String>,
}

#[derive(Args)]
pub(crate) struct Settings {
    /// The default of a setting for every SQL session, such as serve_from=workers; repeats
    #[arg(long, value_name = "NAME=VALUE", value_parser = setting, help_heading = "Settings")]
    set: Vec<(String, String)>,
    /// A folder that all nodes see, or an s3:// prefix, for the setting retry=task
    #[arg(long, value_name = "PATH|URL", help_heading = "Settings")]
    spool: Option<String>,
}

impl Settings {
    pub(crate) fn add_to(&self, server: ServerBuilder) -> ServerBuilder {
        let server = self.spool.iter().fold(server, ServerBuilder::spool);
        self.set.iter().fold(server, |server, (name, value)| server.set(name, value))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Tables")]
pub(crate) struct Tables {
    /// Make a table of each file of data and each folder in DIR; repeats
    #[arg(long, value_name = "DIR")]
    data: Vec<String>,
    /// Make a table of a file, a folder, a glob or an s3:// URL; repeats
    #[arg(long, value_name = "NAME=PATH", value_parser = named_path)]
    table: Vec<(String, String)>,
}

impl Tables {
    pub(crate) fn add_to(&self, server: ServerBuilder) -> ServerBuilder {
        let server = self.data.iter().fold(server, ServerBuilder::data);
        (self.table.iter()).fold(server, |server, (name, path)| server.table(name, path))
    }
}

#[derive(Args)]
pub(crate) struct NodeArgs {
    /// Memory for operators and exchanges, such as 4GiB [default: a share of the machine's]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Memory")]
    memory_limit: Option<usize>,
    /// Where to put what does not fit in memory [default: the temporary folder]
    #[arg(long, value_name = "DIR", help_heading = "Memory")]
    spill_dir: Option<PathBuf>,
    /// The most disk space to spill to, such as 100GiB
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Memory")]
    spill_limit: Option<usize>,
    /// This node's certificate chain, as PEM; switches to grpc+tls://
    #[arg(long, value_name = "FILE", requires = "tls_key", help_heading = "Security")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = "Security")]
    tls_key: Option<PathBuf>,
    /// The certificate authority to trust, as PEM
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    tls_ca: Option<PathBuf>,
    /// Allow a public address without tokens
    #[arg(long, help_heading = "Security")]
    insecure: bool,
}

impl NodeArgs {
    /// Tokens come only from the environment: any user of the machine can read a command line.
    pub(crate) fn security(&self) -> Outcome<Security> {
        let mut security = Security::default().insecure(self.insecure);
        if let Some(token) = environment("FLIGHTX_TOKEN")? {
            security = security.token(token);
        }
        if let Some(token) = environment("FLIGHTX_CLUSTER_TOKEN")? {
            security = security.cluster_token(token);
        }
        if let (Some(cert), Some(key)) = (&self.tls_cert, &self.tls_key) {
            security = security.tls_identity(cert.clone(), key.clone());
        }
        if let Some(ca) = &self.tls_ca {
            security = security.tls_ca(ca.clone());
        }
        Ok(security)
    }

    pub(crate) fn options(&self) -> Outcome<NodeOptions> {
        let mut options = NodeOptions::default().security(self.security()?);
        if let Some(bytes) = self.memory_limit {
            options = options.memory_limit(bytes);
        }
        if let Some(dir) = &self.spill_dir {
            options = options.spill_dir(dir.clone());
        }
        if let Some(bytes) = self.spill_limit {
            options = options.spill_limit(bytes);
        }
        Ok(options)
    }
}

/// An empty variable counts as unset.
pub(crate) fn environment(name: &str) -> Outcome<Option<String>> {
    match env::var(name) {
        Ok(value) => Ok(Some(value).filter(|value| !value.is_empty())),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(Failure::Usage(format!("{name} is not valid UTF-8"))),
    }
}

pub(crate) fn parse() -> Command {
    interpret(&Cli::command().get_matches()).unwrap_or_else(|error| error.exit())
}

fn interpret(matches: &ArgMatches) -> Result<Command, clap::Error> {
    let mut command = Cli::from_arg_matches(matches)?.command;
    if let (
        Command::Sql(SqlArgs { command, file, inputs, .. })
        | Command::Serve(ServeArgs { command, file, inputs, .. }),
        Some((_, matches)),
    ) = (&mut command, matches.subcommand())
    {
        let places = |id| matches.indices_of(id).into_iter().flatten();
        let statements = command.drain(..).map(Input::Sql);
        let files = file.drain(..).map(|path| match path.to_str() {
            Some("-") => Input::Stdin,
            _ => Input::File(path),
        });
        let mut placed: Vec<_> = places("command").zip(statements).collect();
        placed.extend(places("file").zip(files));
        placed.sort_by_key(|(place, _)| *place);
        *inputs = placed.into_iter().map(|(_, input)| input).collect();
    }
    Ok(command)
}

fn size(text: &str) -> Result<usize, String> {
    flightx::parse_size(text).map_err(|error| error.to_string())
}

fn setting(text: &str) -> Result<(String, String), String> {
    let (name, value) =
        text.split_once('=').ok_or("expected NAME=VALUE, such as serve_from=workers")?;
    Ok((name.to_owned(), value.trim().to_owned()))
}

fn duration(text: &str) -> Result<Duration, String> {
    flightx::parse_duration(text).map_err(|error| error.to_string())
}

/// Below the range TPC-H has too few suppliers to give each part its four.
fn scale(text: &str) -> Result<f64, String> {
    (text.parse().ok())
        .filter(|scale| (0.001..=1000.0).contains(scale))
        .ok_or_else(|| "expected a number from 0.001 to 1000".into())
}

fn workers(text: &str) -> Result<usize, String> {
    (text.parse().ok())
        .filter(|workers| *workers <= 256)
        .ok_or_else(|| "expected a whole number up to 256".into())
}

fn positive(text: &str) -> Result<usize, String> {
    (text.parse().ok())
        .filter(|number| *number > 0)
        .ok_or_else(|| "expected a whole number, 1 or more".into())
}

fn named_path(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        // A slash means that the name was left out and the `=` belongs to a Hive folder.
        Some((name, path)) if !name.is_empty() && !name.contains('/') && !path.is_empty() => {
            Ok((name.into(), path.into()))
        }
        _ => Err("expected NAME=PATH, such as trips=lake/trips".into()),
    }
}

fn data_file(text: &str) -> Result<String, String> {
    let lower = text.to_lowercase();
    if lower.ends_with(".sql") {
        Err("this is for files of data; run a script with -f".into())
    } else if lower.starts_with("select ") && !std::path::Path::new(text).exists() {
        Err("this is for files of data; run a statement with -c".into())
    } else if lower.starts_with("grpc://") || lower.starts_with("grpc+tls://") {
        Err("this is for files of data; reach a server with --connect".into())
    } else {
        Ok(text.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statements_and_files_keep_their_order() {
        Cli::command().debug_assert();
        let line = "flightx sql -f a.sql -c one -f - -c --two".split(' ');
        let Ok(Command::Sql(args)) = interpret(&Cli::command().get_matches_from(line)) else {
            panic!("not the sql command");
        };
        let expected = [
            Input::File("a.sql".into()),
            Input::Sql("one".into()),
            Input::Stdin,
            Input::Sql("--two".into()),
        ];
        assert_eq!(args.inputs, expected);
    }

    #[test]
    fn times_take_a_unit_or_mean_seconds() {
        assert_eq!(duration("250ms"), Ok(Duration::from_millis(250)));
        assert_eq!(duration("1.5 m"), Ok(Duration::from_secs(90)));
        assert_eq!(duration("7"), Ok(Duration::from_secs(7)));
        for bad in ["", "s", "-1s", "1e99h", "NaN", "3 weeks", "5é"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_table_path_may_hold_an_equals_sign() {
        assert_eq!(named_path("t=a/k=1"), Ok(("t".into(), "a/k=1".into())));
        assert!(named_path("a/k=1").is_err());
    }
}
