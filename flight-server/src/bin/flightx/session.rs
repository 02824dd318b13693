//! Runs scripts against one client and prints their results as the rows arrive. Dropping any of its
//! futures cancels the running statement on every node.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use flightx::Client;
use futures::StreamExt;
use nu_ansi_term::Style;

use crate::commands::{self, DotCommand};
use crate::failure::{Failure, Outcome, blocking};
use crate::output::{Destination, Format, Output};
use crate::progress::Progress;
use crate::script::Script;
use crate::text;

const DEFAULT_MAX_ROWS: usize = 100;
const MAX_READ_DEPTH: usize = 16;
/// How long a format may hold rows back while it waits for more.
const PATIENCE: Duration = Duration::from_millis(500);
/// Leaving must not hang on a server that has frozen.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// `SHOW TABLES` also lists the views of `information_schema`.
const OWN_TABLES: &str = "SELECT table_schema, table_name, table_type \
    FROM information_schema.tables WHERE table_schema <> 'information_schema' ORDER BY 1, 2";

#[derive(PartialEq)]
pub(crate) enum Flow {
    Continue,
    Quit,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Prompt,
    /// `depth` counts the `.read` commands that led here.
    Script {
        depth: usize,
    },
}

/// A statement fails in the server, which may know the place, or in printing.
enum Fault {
    Server(flightx::Error),
    Local(Failure),
}

impl From<flightx::Error> for Fault {
    fn from(error: flightx::Error) -> Self {
        Self::Server(error)
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self::Local(failure)
    }
}

struct Printed {
    rows: usize,
    is_cut: bool,
    remark: Option<String>,
}

pub(crate) struct Session {
    client: Client,
    format: Format,
    /// 0 shows every row.
    max_rows: usize,
    /// Until it is set, on at the prompt and off in scripts.
    timer: Option<bool>,
    output: Output,
    /// Whether a result has gone to `output`.
    has_printed: bool,
}

impl Session {
    pub(crate) fn new(client: Client, format: Format) -> Self {
        Self {
            client,
            format,
            max_rows: DEFAULT_MAX_ROWS,
            timer: None,
            output: Output::Standard,
            has_printed: false,
        }
    }

    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    pub(crate) async fn close(self) {
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, self.client.close()).await;
    }

    /// Runs the whole items that `script` holds, up to the first that fails. No result is cut.
    pub(crate) async fn run_script(&mut self, script: &mut Script) -> Outcome<Flow> {
        self.run(script, Origin::Script { depth: 0 }).await
    }

    /// As [`Self::run_script`], but results are cut to the terminal and followed by a summary.
    pub(crate) async fn run_typed(&mut self, input: &str) -> Outcome<Flow> {
        self.run(&mut Script::unnamed(input), Origin::Prompt).await
    }

    async fn run(&mut self, script: &mut Script, origin: Origin) -> Outcome<Flow> {
        while let Some(item) = script.next_item() {
            let text = script.text_of(&item);
            let result = if item.is_command {
                self.command(text, origin).await
            } else {
                self.statement(text, origin).await.map(|()| Flow::Continue)
            };
            match result {
                Ok(Flow::Continue) => {}
                Ok(Flow::Quit) => return Ok(Flow::Quit),
                Err(Fault::Server(error)) => {
                    let position = error.position().filter(|_| !item.is_command);
                    let mut message = error.to_string();
                    // The server counts from the statement's start, and the caret says it better.
                    if let Some((line, column)) = position {
                        message =
                            message.replace(&format!(" at Line: {line}, Column: {column}"), "");
                    }
                    return Err(script.blame(&item, &message, position));
                }
                Err(Fault::Local(Failure::Error(message))) => {
                    return Err(script.blame(&item, &message, None));
                }
                Err(Fault::Local(failure)) => return Err(failure),
            }
        }
        Ok(Flow::Continue)
    }

    async fn command(&mut self, line: &str, origin: Origin) -> Result<Flow, Fault> {
        match DotCommand::parse(line).map_err(Failure::Error)? {
            DotCommand::Help => note!("{}", commands::help()),
            DotCommand::Quit => return Ok(Flow::Quit),
            DotCommand::Tables => self.statement(OWN_TABLES, origin).await?,
            DotCommand::Describe(table) => {
                self.statement(&format!("DESCRIBE {table}"), origin).await?;
            }
            DotCommand::Format(None) => note!("The format is {}.", self.format.name()),
            DotCommand::Format(Some(format)) => {
                self.output.check(format).map_err(Failure::Error)?;
                self.format = format;
            }
            DotCommand::MaxRows(None) => match self.max_rows {
                0 => note!("The prompt shows every row."),
                rows => note!("The prompt shows up to {}.", text::count(rows, "row")),
            },
            DotCommand::MaxRows(Some(rows)) => self.max_rows = rows,
            DotCommand::Timer(None) if self.is_timed(origin) => note!("The timer is on."),
            DotCommand::Timer(None) => note!("The timer is off."),
            DotCommand::Timer(setting) => self.timer = setting,
            DotCommand::Output(None) => self.output = Output::Standard,
            DotCommand::Output(Some(path)) => {
                let name = text::escape(&path.display().to_string()).into_owned();
                self.output = Output::create(path).await?;
                self.has_printed = false;
                if origin == Origin::Prompt {
                    let format = self.format.name();
                    note!("Results go to {name}, in the format {format}. .output alone ends that.");
                }
            }
            DotCommand::Read(path) => {
                let depth = match origin {
                    Origin::Prompt => 1,
                    Origin::Script { depth } => depth + 1,
                };
                if depth > MAX_READ_DEPTH {
                    let name = path.display();
                    let message = format!(
                        ".read is nested over {MAX_READ_DEPTH} deep; does {name} read itself?"
                    );
                    return Err(Failure::Error(message).into());
                }
                let mut script = blocking(move || Script::read(&path)).await??;
                return Ok(Box::pin(self.run(&mut script, Origin::Script { depth })).await?);
            }
        }
        Ok(Flow::Continue)
    }

    fn is_timed(&self, origin: Origin) -> bool {
        self.timer.unwrap_or(origin == Origin::Prompt)
    }

    async fn statement(&mut self, sql: &str, origin: Origin) -> Result<(), Fault> {
        let started = Instant::now();
        let client = self.client.clone();
        let progress = Progress::new();
        let printed = tokio::select! {
            biased;
            printed = self.print(sql, origin, &progress) => printed?,
            never = progress.follow(&client) => match never {},
        };
        drop(progress);
        if origin == Origin::Prompt || self.is_timed(origin) {
            let elapsed = self.is_timed(origin).then(|| started.elapsed());
            let style = text::style(io::stderr().is_terminal(), Style::new().dimmed());
            note!("{}", style.paint(summary(printed, elapsed)));
        }
        Ok(())
    }

    /// Returns `None` for a statement whose result is not rows.
    async fn print(
        &mut self,
        sql: &str,
        origin: Origin,
        progress: &Progress,
    ) -> Result<Option<Printed>, Fault> {
        let mut rows = self.client.execute(sql).await?;
        rows.warnings().iter().for_each(|warning| note!("warning: {}", text::escape(warning)));
        progress.watch(rows.query_id());
        let schema = rows.schema();
        if schema.fields().is_empty() {
            while rows.next().await.transpose()?.is_some() {}
            return Ok(None);
        }
        self.output.check(self.format).map_err(Failure::Error)?;
        let terminal_columns = self.output.is_terminal().then(|| text::terminal_size().0);
        let destination = Destination {
            terminal_columns,
            may_cut: origin == Origin::Prompt && terminal_columns.is_some(),
            is_first: !std::mem::replace(&mut self.has_printed, true),
        };
        let max_rows = match self.max_rows {
            rows @ 1.. if destination.may_cut => rows,
            _ => usize::MAX,
        };
        let mut encoder = self.format.encoder(&schema, rows.is_plan(), destination)?;
        let write = async |bytes: &mut Vec<u8>| match bytes.last() {
            None => Ok(()),
            Some(&last) => {
                let is_standard = matches!(self.output, Output::Standard);
                let _hidden = is_standard.then(|| progress.hide(last == b'\n'));
                self.output.write(std::mem::take(bytes)).await
            }
        };

        let mut count = 0;
        let mut is_cut = false;
        let mut bytes = Vec::new();
        let mut held_since = None;
        while !is_cut {
            let deadline = held_since.map(|since| since + PATIENCE);
            let next = match deadline {
                Some(deadline) => tokio::time::timeout_at(deadline, rows.next()).await,
                None => Ok(rows.next().await),
            };
            match next {
                Ok(None) => break,
                Ok(Some(batch)) => {
                    let batch = batch?;
                    let wanted = batch.num_rows().min(max_rows - count);
                    is_cut = wanted < batch.num_rows();
                    count += wanted;
                    if wanted > 0 {
                        encoder.batch(&batch.slice(0, wanted), &mut bytes)?;
                        held_since.get_or_insert_with(tokio::time::Instant::now);
                    }
                }
                Err(_) => {
                    encoder.release(&mut bytes);
                    held_since = None;
                }
            }
            write(&mut bytes).await?;
        }
        let is_plan = rows.is_plan();
        drop(rows);
        encoder.finish(&mut bytes)?;
        write(&mut bytes).await?;
        Ok((!is_plan).then(|| Printed { rows: count, is_cut, remark: encoder.remark() }))
    }
}

fn summary(printed: Option<Printed>, elapsed: Option<Duration>) -> String {
    let time = elapsed.map_or(String::new(), |time| format!(" in {}", text::elapsed(time)));
    let Some(printed) = printed else {
        return format!("Done{time}");
    };
    let rows = text::count(printed.rows, "row");
    let mut summary = if printed.is_cut {
        format!("First {rows}{time}. The result has more and was cut: .maxrows 0 shows all.")
    } else {
        format!("{rows}{time}")
    };
    summary.extend(printed.remark.map(|remark| format!("\n{remark}")));
    summary
}
