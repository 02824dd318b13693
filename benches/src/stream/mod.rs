//! One stream of pages from another process: by transport, and by codec.
//!
//! Connections stay open between runs. The Flight contenders end with validated record batches, and
//! raw TCP with bytes in one reused buffer.

pub mod source;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use arrow_flight::{FlightClient, Ticket};
use flightx_exchange::{Compression, Connection, ExchangeClient, Source};
use tonic::transport::Channel;

use crate::inputs::{Input, Shape};
use crate::local::count_all;
use crate::measure::{Runs, check_rows, cpu_seconds, interleave};
use crate::{Result, proxy};

/// The rows that make a page of 1 MiB, or for lineitem a little less.
const PAGES: [(Shape, usize); 3] =
    [(Shape::Narrow, 128 << 10), (Shape::Wide, 8 << 10), (Shape::LineItem, 4 << 10)];
const BYTES_PER_RUN: usize = 1 << 30;

/// The other process, which [`source`] describes. It ends when its standard input does.
struct Peer {
    child: Child,
    said: BufReader<ChildStdout>,
    runs: usize,
}

struct Run {
    gigabytes_per_second: f64,
    cpu_seconds_per_gigabyte: f64,
}

impl Peer {
    /// Also returns the addresses of its flightx, arrow-flight and raw servers.
    fn start() -> Result<(Self, [SocketAddr; 3])> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("stream-source").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let said = BufReader::new(child.stdout.take().ok_or("no pipe")?);
        let mut peer = Self { child, said, runs: 0 };
        let addresses = serde_json::from_str(&peer.line()?)?;
        Ok((peer, addresses))
    }

    fn line(&mut self) -> Result<String> {
        Ok(self.said.by_ref().lines().next().ok_or("the source has stopped")??)
    }

    /// Chooses the pages for the next run. Returns the name to ask for, and the bytes that flightx
    /// sent in the run before.
    fn prepare(&mut self, input: usize, bytes: usize) -> Result<(String, f64)> {
        self.runs += 1;
        let name = format!("run{}", self.runs);
        let order = serde_json::to_string(&(&name, input, bytes))?;
        writeln!(self.child.stdin.as_ref().ok_or("no pipe")?, "{order}")?;
        Ok((name, self.line()?.parse()?))
    }

    async fn time(&self, input: &Input, read: impl Future<Output = Result<usize>>) -> Result<Run> {
        let cpu = || Result::Ok(cpu_seconds(self.child.id())? + cpu_seconds(std::process::id())?);
        let (cpu_before, start) = (cpu()?, Instant::now());
        let rows = read.await?;
        let (seconds, cpu) = (start.elapsed().as_secs_f64(), cpu()? - cpu_before);
        check_rows(rows, input.rows())?;
        let gigabytes = input.bytes() as f64 / 1e9;
        Ok(Run {
            gigabytes_per_second: gigabytes / seconds,
            cpu_seconds_per_gigabyte: cpu / gigabytes,
        })
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}

async fn read_exchange(
    connection: &Connection,
    name: &str,
    input: &Input,
    compression: Compression,
) -> Result<usize> {
    let client = ExchangeClient::builder(input.batches[0].schema()).compression(compression);
    let client = client.source(Source::remote(connection.clone(), name, 0));
    count_all([client.start()].into_iter()).await
}

async fn read_default(channel: &Channel) -> Result<usize> {
    let stream = FlightClient::new(channel.clone()).do_get(Ticket::new("")).await;
    count_all([stream].into_iter()).await
}

fn read_raw(mut socket: &TcpStream, input: &Input) -> Result<usize> {
    let mut page = vec![0; 1 << 20];
    socket.write_all(b"?")?;
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length)?;
    let mut left = usize::from_le_bytes(length);
    while left > 0 {
        let bytes = left.min(page.len());
        socket.read_exact(&mut page[..bytes])?;
        left -= bytes;
    }
    Ok(input.rows())
}

pub async fn transports(rounds: usize) -> Result<()> {
    let (mut peer, [flightx, default, raw]) = Peer::start()?;
    let connection = Connection::to(&format!("grpc://{flightx}"))?;
    let channel = Channel::from_shared(format!("http://{default}"))?.connect().await?;
    let socket = TcpStream::connect(raw)?;
    println!(
        "| pages | flightx GB/s | arrow-flight GB/s | raw TCP GB/s | of arrow-flight | of raw TCP \
         | CPU s per GB, in that order |"
    );
    println!("|---|---:|---:|---:|---:|---:|---:|");
    for (index, (shape, rows)) in PAGES.into_iter().enumerate() {
        let input = Input::new(shape, rows)?.repeated(BYTES_PER_RUN);
        let runs = interleave::<3, _>(rounds, async |contender| {
            let (name, _) = peer.prepare(index, BYTES_PER_RUN)?;
            let read = async {
                match contender {
                    0 => read_exchange(&connection, &name, &input, Compression::Auto).await,
                    1 => read_default(&channel).await,
                    _ => read_raw(&socket, &input),
                }
            };
            peer.time(&input, read).await
        });
        let runs = runs.await?;
        let [ours, default, raw] =
            runs.each_ref().map(|runs| Runs::of(runs, |run| run.gigabytes_per_second));
        let cpu = runs.map(|runs| Runs::of(&runs, |run| run.cpu_seconds_per_gigabyte).median());
        println!(
            "| {} | {ours} | {default} | {raw} | {:.2} | {:.2} | {} |",
            input.name,
            ours.median() / default.median(),
            ours.median() / raw.median(),
            cpu.map(|seconds| format!("{seconds:.2}")).join(", ")
        );
    }
    Ok(())
}

pub async fn codecs(rounds: usize) -> Result<()> {
    const CODECS: [Compression; 3] = [Compression::None, Compression::Lz4, Compression::Zstd];
    let (mut peer, [direct, ..]) = Peer::start()?;
    let links = [("loopback", direct, 192 << 20), ("1 Gbit/s", proxy::start(direct)?, 48 << 20)];
    println!("| pages | link | compression | GB/s of rows | of `none` | bytes sent per byte |");
    println!("|---|---|---|---:|---:|---:|");
    // Random numbers do not shrink, so the first input shows what trying costs.
    for index in [0, 2] {
        let distinct = Input::new(PAGES[index].0, PAGES[index].1)?;
        for (link, address, bytes) in links {
            let connection = Connection::to(&format!("grpc://{address}"))?;
            let input = distinct.repeated(bytes);
            let runs = interleave::<3, _>(rounds, async |codec| {
                let (name, _) = peer.prepare(index, bytes)?;
                let read = read_exchange(&connection, &name, &input, CODECS[codec]);
                let speed = peer.time(&input, read).await?.gigabytes_per_second;
                Ok((speed, peer.prepare(index, bytes)?.1 / input.bytes() as f64))
            });
            let runs = runs.await?;
            let speeds = runs.each_ref().map(|runs| Runs::of(runs, |run| run.0));
            for ((codec, speed), runs) in CODECS.iter().zip(&speeds).zip(&runs) {
                let (name, ratio) = (input.name, speed.median() / speeds[0].median());
                println!(
                    "| {name} | {link} | `{codec}` | {speed} | {ratio:.2} | {:.2} |",
                    runs[0].1
                );
            }
        }
    }
    Ok(())
}
