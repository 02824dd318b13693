//! An embedded cluster over a [`Lake`], driven from plain test functions.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow_flight::{Action, FlightClient};
use flightx::{Client, NodeOptions, Rows, Security, Server};
use futures::TryStreamExt;
use serde_json::Value;
use tonic::transport::Channel;

use crate::lake::{Answer, DEADLINE, Lake, Outcome, RUNTIME, samples, text, within_deadline};
use crate::report::Report;

pub const WORKERS: usize = 3;

pub struct Cluster {
    pub lake: Arc<Lake>,
    pub client: Client,
    url: String,
    nodes: Option<Nodes>,
}

enum Nodes {
    Embedded(Server),
    Process(Child),
}

impl Cluster {
    /// Every scan uses every worker, however small its table.
    pub fn start(lake: Arc<Lake>, workers: usize, node: NodeOptions) -> Self {
        let builder = Server::builder().workers(workers).node(node).owner_rights(true);
        let server = RUNTIME.block_on(builder.data(lake.path().to_str().unwrap()).start()).unwrap();
        Self::new(lake, server.url().to_owned(), Nodes::Embedded(server))
    }

    /// The same in a `flightx serve`, which may be an optimised build.
    pub fn spawn(binary: &str, lake: Arc<Lake>, workers: usize) -> Self {
        let mut serve = Command::new(binary);
        serve.args(["serve", "--listen", "127.0.0.1:0", "--workers", &workers.to_string()]);
        let mut process =
            serve.arg("--data").arg(lake.path()).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let url = log.find_map(|line| Some(line.strip_prefix("listening on ")?.to_owned()));
        std::thread::spawn(|| log.for_each(drop));
        Self::new(lake, url.expect("the server starts"), Nodes::Process(process))
    }

    fn new(lake: Arc<Lake>, url: String, nodes: Nodes) -> Self {
        let cluster = Self { lake, client: connect(&url), url, nodes: Some(nodes) };
        cluster.set("flightx.min_split_size", 0).set("flightx.drivers", 2);
        cluster
    }

    pub fn over(lake: Arc<Lake>) -> Self {
        Self::start(lake, WORKERS, NodeOptions::default())
    }

    pub fn over_samples() -> Self {
        Self::over(samples())
    }

    pub fn connect(&self) -> Client {
        connect(&self.url)
    }

    pub fn set(&self, name: &str, value: impl ToString) -> &Self {
        self.answer(&format!("SET {name} = '{}'", value.to_string())).unwrap();
        self
    }

    pub fn joins(&self, distribution: &str) -> &Self {
        self.set("flightx.join_distribution", distribution)
    }

    pub fn buffers(&self, limit_bytes: usize, page_bytes: usize) -> &Self {
        self.set("flightx.output_buffer_size", limit_bytes)
            .set("flightx.exchange_buffer_size", limit_bytes)
            .set("flightx.page_size", page_bytes)
    }

    /// Buffers and batches so small that the sample tables fill every exchange many times over.
    pub fn tight(&self) -> &Self {
        self.buffers(4096, 2048).set("datafusion.execution.batch_size", 128)
    }

    pub fn open(&self, sql: &str) -> Outcome<Rows> {
        within_deadline(async { self.client.execute(sql).await.map_err(text) })
    }

    pub fn answer(&self, sql: &str) -> Outcome<Answer> {
        read(self.open(sql)?)
    }

    /// The report of a query, running or not.
    pub fn report(&self, id: &str) -> Report {
        Report::new(within_deadline(async { self.client.report(id).await.map_err(text) }).unwrap())
    }

    pub fn final_report(&self, id: &str) -> Report {
        eventually("the query ends", || Some(self.report(id)).filter(Report::has_ended))
    }

    /// Runs a query, and returns its rows and the plan that ran.
    #[track_caller]
    pub fn run(&self, sql: &str) -> (Answer, Report) {
        let rows = self.open(sql).unwrap_or_else(|error| panic!("{error}\n{sql}"));
        let id = id_of(&rows);
        let answer = read(rows).unwrap_or_else(|error| panic!("{error}\n{}", self.report(&id)));
        let report = self.report(&id);
        assert!(report.has_ended(), "whoever has the rows finds the query ended\n{report}");
        (answer, report)
    }

    /// Requires DataFusion's rows, in any order.
    #[track_caller]
    pub fn check(&self, sql: &str) -> Report {
        self.check_sorted(sql, 0)
    }

    /// Requires DataFusion's rows, and its order in the first `sorted_by` columns.
    #[track_caller]
    pub fn check_sorted(&self, sql: &str, sorted_by: usize) -> Report {
        let expected = self.lake.answer(sql).unwrap_or_else(|error| panic!("{error}\n{sql}"));
        self.expect(sql, &expected, sorted_by)
    }

    #[track_caller]
    pub fn expect(&self, sql: &str, expected: &Answer, sorted_by: usize) -> Report {
        let (answer, report) = self.run(sql);
        if let Err(difference) = answer.matches(expected, sorted_by) {
            panic!("{difference}\n{report}");
        }
        report
    }

    pub fn explain(&self, sql: &str) -> Report {
        let plan = self.answer(&format!("EXPLAIN (TYPE DISTRIBUTED, FORMAT JSON) {sql}")).unwrap();
        Report::new(serde_json::from_str(&plan.rows[0][0]).unwrap())
    }

    /// What the `status` action says on the coordinator, and then on each worker.
    pub fn statuses(&self) -> Vec<Value> {
        let workers = self.answer("SHOW WORKERS").unwrap();
        let url = workers.columns.iter().position(|name| name == "url").unwrap();

        let urls = [&*self.url].into_iter().chain(workers.rows.iter().map(|row| &*row[url]));
        urls.map(|url| within_deadline(status(url)).unwrap()).collect()
    }

    pub fn becomes_idle(&self) {
        let is_idle = |status: &Value| {
            ["tasks", "buffered_bytes", "spilled_bytes"].iter().all(|key| status[key] == 0)
        };
        eventually("every node is idle", || self.statuses().iter().all(is_idle).then_some(()));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        match self.nodes.take() {
            Some(Nodes::Embedded(server)) => RUNTIME.block_on(server.stop()),
            Some(Nodes::Process(mut process)) => drop((process.kill(), process.wait())),
            None => {}
        }
    }
}

fn connect(url: &str) -> Client {
    RUNTIME.block_on(Client::connect(url, &Security::default())).unwrap()
}

pub fn id_of(rows: &Rows) -> String {
    rows.query_id().expect("a query has an id").to_string()
}

pub fn read(rows: Rows) -> Outcome<Answer> {
    let schema = rows.schema();
    let batches: Vec<_> = within_deadline(async { rows.try_collect().await.map_err(text) })?;
    Ok(Answer::new(&schema, &batches))
}

async fn status(url: &str) -> Outcome<Value> {
    let endpoint = Channel::from_shared(url.replacen("grpc", "http", 1)).map_err(text)?;
    let mut client = FlightClient::new(endpoint.connect().await.map_err(text)?);
    let mut replies = client.do_action(Action::new("status", "")).await.map_err(text)?;
    serde_json::from_slice(&replies.try_next().await.map_err(text)?.ok_or("no reply")?)
        .map_err(text)
}

#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        std::thread::sleep((start.elapsed() / 4).min(Duration::from_millis(250)));
    }
}
