//! Pins the public API of the crate `flightx` 0.1.0 as a program of that time uses it: signatures,
//! trait impls, defaults, and the spellings of sizes and times. This file is never edited. If it
//! stops compiling or passing, the change has broken such a program, and the change must give way.
//! It shares no code with the other tests.

#![allow(deprecated)]

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::util::display::array_value_to_string;
use datafusion::common::DataFusionError;
use datafusion::sql::sqlparser::parser::ParserError;
use flightx::{
    Client, Error, NodeOptions, Result, Rows, Security, Server, ServerBuilder, Worker,
    WorkerBuilder, format_size, parse_duration, parse_size,
};
use flightx_exchange::ErrorKind;
use futures::{FutureExt, Stream, TryStreamExt};
use tonic::{Code, Status};

/// Compiles only if the type has these traits, and those that every type of the crate has.
macro_rules! implements {
    ($type:ty: $($bounds:tt)*) => {
        const _: () = {
            const fn check<T: Debug + Send + Unpin + 'static + $($bounds)*>() {}
            check::<$type>()
        };
    };
}

implements!(Client: Sync + Clone);
implements!(Error: Sync + Clone + std::error::Error);
implements!(Error: From<ArrowError> + From<DataFusionError> + From<ParserError>);
implements!(Error: From<flightx_exchange::Error> + Into<flightx_exchange::Error> + Into<Status>);
implements!(NodeOptions: Sync + Clone + Default);
implements!(Rows: Stream<Item = Result<RecordBatch>>);
implements!(Security: Sync + Clone + Default);
implements!(Server: Sync);
implements!(ServerBuilder: Sync + Clone);
implements!(Worker: Sync);
implements!(WorkerBuilder: Sync + Clone);

type Position = Option<(usize, usize)>;

const _: Result<()> = std::result::Result::<(), Error>::Ok(());
const _: Result<(), u8> = std::result::Result::<(), u8>::Ok(());

const _: fn(&str) -> Result<usize> = parse_size;
const _: fn(&str) -> Result<Duration> = parse_duration;
const _: fn(u64) -> String = format_size;
const _: fn(&Error) -> Position = Error::position;
const _: fn(&Error) -> bool = Error::is_cancelled;
const _: fn(&Rows) -> SchemaRef = Rows::schema;
const _: fn(&Rows) -> Option<&str> = Rows::query_id;
const _: fn(&Rows) -> bool = Rows::is_plan;

const _: fn(NodeOptions, usize) -> NodeOptions = NodeOptions::memory_limit;
const _: fn(NodeOptions, PathBuf) -> NodeOptions = NodeOptions::spill_dir;
const _: fn(NodeOptions, usize) -> NodeOptions = NodeOptions::spill_limit;
const _: fn(NodeOptions, Security) -> NodeOptions = NodeOptions::security;
const _: fn(NodeOptions, Duration) -> NodeOptions = NodeOptions::drain_timeout;
const _: fn(Security, String) -> Security = Security::token;
const _: fn(Security, String) -> Security = Security::cluster_token;
const _: fn(Security, PathBuf, String) -> Security = Security::tls_identity;
const _: fn(Security, PathBuf) -> Security = Security::tls_ca;
const _: fn(Security, bool) -> Security = Security::insecure;

const _: fn() -> ServerBuilder = Server::builder;
const _: fn(&Server) -> &str = Server::url;
const _: fn(&Server) -> Option<&str> = Server::ui_url;
const _: fn(ServerBuilder, String) -> ServerBuilder = ServerBuilder::listen;
const _: fn(ServerBuilder, String) -> ServerBuilder = ServerBuilder::advertise;
const _: fn(ServerBuilder, &'static str) -> ServerBuilder = ServerBuilder::advertise;
const _: fn(ServerBuilder, String) -> ServerBuilder = ServerBuilder::ui;
const _: fn(ServerBuilder, usize) -> ServerBuilder = ServerBuilder::workers;
const _: fn(ServerBuilder, NodeOptions) -> ServerBuilder = ServerBuilder::node;
const _: fn(ServerBuilder, String, String) -> ServerBuilder = ServerBuilder::table;
const _: fn(ServerBuilder, String) -> ServerBuilder = ServerBuilder::file;
const _: fn(ServerBuilder, String) -> ServerBuilder = ServerBuilder::data;
const _: fn(ServerBuilder, String) -> ServerBuilder = ServerBuilder::allow_read;
const _: fn(ServerBuilder, String) -> ServerBuilder = ServerBuilder::allow_write;
const _: fn(ServerBuilder, usize) -> ServerBuilder = ServerBuilder::max_queries;
const _: fn(ServerBuilder, usize) -> ServerBuilder = ServerBuilder::max_queued;
const _: fn(ServerBuilder, Duration) -> ServerBuilder = ServerBuilder::queue_timeout;
const _: fn(ServerBuilder, bool) -> ServerBuilder = ServerBuilder::owner_rights;
const _: fn(ServerBuilder, bool) -> ServerBuilder = ServerBuilder::private;

const _: fn(String) -> WorkerBuilder = Worker::builder;
const _: fn(&Worker) -> &str = Worker::url;
const _: fn(WorkerBuilder, String) -> WorkerBuilder = WorkerBuilder::listen;
const _: fn(WorkerBuilder, String) -> WorkerBuilder = WorkerBuilder::advertise;
const _: fn(WorkerBuilder, &'static str) -> WorkerBuilder = WorkerBuilder::advertise;
const _: fn(WorkerBuilder, NodeOptions) -> WorkerBuilder = WorkerBuilder::node;

/// Compiles only if `future` yields a `T` and may move between threads. Only a hang times out.
async fn sendable<T>(future: impl Future<Output = T> + Send) -> T {
    tokio::time::timeout(Duration::from_secs(180), future).await.expect("it hangs")
}

async fn start(builder: ServerBuilder) -> (Server, Client) {
    let server = sendable::<Result<Server>>(builder.start()).await.unwrap();
    let client = sendable::<Result<Client>>(server.client()).await.unwrap();
    (server, client)
}

async fn connect(server: &Server, security: Security) -> Result<Client> {
    sendable(Client::connect(server.url(), &security)).await
}

/// The values of one column of the result, as text.
async fn column(client: &Client, sql: &str, name: &str) -> Result<Vec<String>> {
    let rows = sendable::<Result<Rows>>(client.execute(sql)).await?;
    let mut values = Vec::new();
    for batch in sendable(rows.try_collect::<Vec<_>>()).await? {
        for row in 0..batch.num_rows() {
            values.push(array_value_to_string(&batch[name], row)?);
        }
    }
    Ok(values)
}

fn inside(folder: &Path, name: &str) -> String {
    folder.join(name).to_str().unwrap().to_owned()
}

#[test]
fn sizes_keep_their_spellings() {
    for (text, bytes) in [
        ("0", 0),
        ("512", 512),
        ("7B", 7),
        ("7.9", 7),
        ("5.", 5),
        ("1k", 1 << 10),
        (".5K", 512),
        ("64KiB", 64 << 10),
        ("64 kib", 64 << 10),
        ("64KB", 64_000),
        ("2M", 2 << 20),
        ("2mb", 2_000_000),
        ("1.5MiB", 3 << 19),
        ("1G", 1 << 30),
        ("1GiB", 1 << 30),
        (" 1.5 gb ", 1_500_000_000),
        ("1t", 1 << 40),
        ("1TB", 1_000_000_000_000),
        ("4096TiB", 1 << 52),
    ] {
        assert_eq!(parse_size(text).ok(), Some(bytes), "{text}");
    }
    for text in ["", "MiB", "-1", "1.2.3", "5 apples"] {
        assert!(parse_size(text).is_err(), "{text}");
    }
}

#[test]
fn times_keep_their_spellings() {
    for (text, milliseconds) in [
        ("0", 0),
        ("30", 30_000),
        ("1.5", 1500),
        ("1e3", 1_000_000),
        ("1E3 ms", 1000),
        ("5e-1s", 500),
        ("250ms", 250),
        ("250MS", 250),
        (".5s", 500),
        ("5.s", 5000),
        ("+5s", 5000),
        (" 7 S ", 7000),
        ("5m", 300_000),
        ("5M", 300_000),
        ("5 MIN", 300_000),
        ("1.5h", 5_400_000),
        ("1D", 86_400_000),
        ("365d", 31_536_000_000),
    ] {
        assert_eq!(parse_duration(text).ok(), Some(Duration::from_millis(milliseconds)), "{text}");
    }
    assert_eq!(parse_duration("0.5ms").ok(), Some(Duration::from_micros(500)));
    for text in ["", "s", "-1s", "NaN", "1e99h", "5 apples"] {
        assert!(parse_duration(text).is_err(), "{text}");
    }
}

#[test]
fn sizes_are_printed_to_three_figures() {
    for (bytes, text) in [
        (0, "0 B"),
        (1023, "1023 B"),
        (1024, "1.00 KiB"),
        (3 << 19, "1.50 MiB"),
        (32 << 20, "32.0 MiB"),
        (100 << 30, "100 GiB"),
        (1 << 40, "1.00 TiB"),
    ] {
        assert_eq!(format_size(bytes), text);
    }
}

#[test]
fn errors_convert_with_their_kind() {
    let original = flightx_exchange::Error::new(ErrorKind::Cancelled, "the cause");
    let error = Error::from(original.clone());
    assert!(error.is_cancelled());
    assert_eq!((error.to_string().as_str(), error.position()), ("the cause", None));
    assert_eq!(flightx_exchange::Error::from(error.clone()), original);
    for (error, code) in [
        (error, Code::Aborted),
        (ArrowError::DivideByZero.into(), Code::InvalidArgument),
        (ParserError::ParserError("x".to_owned()).into(), Code::InvalidArgument),
        (DataFusionError::Plan("x".to_owned()).into(), Code::InvalidArgument),
        (DataFusionError::ResourcesExhausted("x".to_owned()).into(), Code::ResourceExhausted),
    ] {
        assert_eq!(Status::from(error).code(), code);
    }
}

#[tokio::test]
async fn a_default_server_answers_reports_and_cancels() {
    let (server, client) = start(Server::builder()).await;
    assert!(server.url().starts_with("grpc://127.0.0.1:") && server.ui_url().is_none());
    assert_eq!(column(&client, "SHOW WORKERS", "state").await.unwrap(), ["active", "active"]);

    let rows = client.execute("SELECT 6 * 7 AS answer").await.unwrap();
    assert_eq!((rows.schema().field(0).name().as_str(), rows.is_plan()), ("answer", false));
    let id = rows.query_id().unwrap().to_owned();
    let batches: Vec<RecordBatch> = rows.try_collect().await.unwrap();
    assert_eq!(batches.iter().map(RecordBatch::num_rows).sum::<usize>(), 1);
    let report = sendable::<Result<serde_json::Value>>(client.report(&id)).await.unwrap();
    assert!(report["id"] == id && report["state"] == "finished" && report["rows"] == 1, "{report}");

    assert!(client.execute("EXPLAIN SELECT 1").await.unwrap().is_plan());
    let error = client.execute("SELECT 1,\n  nothing").await.unwrap_err();
    assert_eq!((error.position(), error.is_cancelled()), (Some((2, 3)), false));

    let mut endless = client.execute("SELECT * FROM range(1000000000000000)").await.unwrap();
    assert!(endless.try_next().await.unwrap().is_some());
    sendable::<Result<()>>(client.cancel(endless.query_id().unwrap())).await.unwrap();
    let error = sendable(endless.try_for_each(async |_| Ok(()))).await.unwrap_err();
    assert!(error.is_cancelled(), "{error}");
    sendable::<()>(server.stop()).await;
}

#[tokio::test]
async fn clones_of_a_client_share_a_session_until_it_is_closed() {
    let (server, client) = start(Server::builder().workers(1)).await;
    let size = async |client: &Client| column(client, "SHOW flightx.page_size", "value").await;
    let set = client.execute("SET flightx.page_size = '2M'").await.unwrap();
    assert!(set.schema().fields().is_empty() && set.query_id().is_none());
    assert_eq!(size(&client.clone()).await.unwrap(), ["2MiB"]);
    let other = connect(&server, Security::default()).await.unwrap();
    assert_eq!(size(&other).await.unwrap(), ["1MiB"]);
    sendable::<Result<()>>(client.close()).await.unwrap();
    assert_eq!(size(&client).await.unwrap(), ["1MiB"]);
    server.stop().await;
}

#[tokio::test]
async fn tables_and_rights_come_from_the_builder() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| inside(folder.path(), name);
    let copy = |name| format!("COPY (SELECT 7 AS n) TO '{}'", path(name));
    let select = |name| format!("SELECT n FROM '{}'", path(name));

    let (server, owner) = start(Server::builder().owner_rights(true).private(true)).await;
    for name in ["lake/a.parquet", "b.parquet", "open/c.parquet", "shut.parquet", "out/d.parquet"] {
        assert_eq!(column(&owner, &copy(name), "count").await.unwrap(), ["1"]);
    }
    assert!(connect(&server, Security::default()).await.is_err());
    server.stop().await;

    let node = NodeOptions::default().memory_limit(256 << 20).spill_dir(folder.path());
    let builder = Server::builder()
        .listen("127.0.0.1:0")
        .ui("127.0.0.1:0")
        .workers(1)
        .node(node.spill_limit(1 << 30).drain_timeout(Duration::from_secs(1)))
        .data(path("lake").as_str())
        .file(path("b.parquet").as_str())
        .table("named", path("b.parquet").as_str())
        .allow_read(path("open").as_str())
        .allow_write(path("out").as_str())
        .max_queries(4)
        .max_queued(4)
        .queue_timeout(Duration::from_secs(60));
    let (server, client) = start(builder).await;
    assert!(server.ui_url().unwrap().starts_with("http://127.0.0.1:"));
    let limits = column(&client, "SHOW WORKERS", "memory_limit_bytes").await.unwrap();
    assert_eq!(limits, ["268435456"]);
    for sql in
        ["SELECT n FROM a", "SELECT n FROM b", "SELECT n FROM named", &select("open/c.parquet")]
    {
        assert_eq!(column(&client, sql, "n").await.unwrap(), ["7"], "{sql}");
    }
    assert_eq!(column(&client, &copy("out/e.parquet"), "count").await.unwrap(), ["1"]);
    assert!(column(&client, &select("shut.parquet"), "n").await.is_err());
    assert!(column(&client, &copy("open/e.parquet"), "count").await.is_err());

    sendable::<()>(server.drain()).await;
    assert!(column(&client, "SELECT n FROM a", "n").await.is_err());
    server.stop().await;
}

#[tokio::test]
async fn a_worker_joins_over_tls_with_tokens() {
    let folder = tempfile::tempdir().unwrap();
    let (cert, key) = (folder.path().join("cert.pem"), folder.path().join("key.pem"));
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    std::fs::write(&cert, identity.cert.pem()).unwrap();
    std::fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    let trusting = Security::default().tls_ca(&cert).insecure(false);
    let security = trusting.clone().token("sesame").cluster_token("barley");
    assert!(!format!("{security:?}").contains("sesame"));
    let node = NodeOptions::default().security(security.tls_identity(&cert, &key));

    let (server, _) = start(Server::builder().workers(0).node(node.clone())).await;
    assert!(server.url().starts_with("grpc+tls://127.0.0.1:"));
    let joining = Worker::builder(server.url()).listen("127.0.0.1:0").node(node).start();
    let worker = sendable::<Result<Worker>>(joining).await.unwrap();
    assert!(sendable::<Error>(worker.refused()).now_or_never().is_none());

    assert!(connect(&server, trusting.clone()).await.is_err());
    let client = connect(&server, trusting.token("sesame")).await.unwrap();
    assert_eq!(column(&client, "SHOW WORKERS", "url").await.unwrap(), [worker.url()]);
    sendable::<()>(worker.drain()).await;
    sendable::<()>(worker.stop()).await;
    server.stop().await;
}
