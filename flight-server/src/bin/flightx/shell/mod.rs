//! The interactive shell: it reads input, hands it to the session, and outlives errors and Ctrl-C.
//!
//! A terminal that can take it gets a line editor. Any other is read line by line.

mod complete;
mod editor;
mod highlight;
mod words;

use std::io::{self, IsTerminal, Write};

use tokio::task::JoinHandle;

use self::editor::Editor;
use crate::failure::{Failure, Outcome};
use crate::session::{Flow, Session};
use crate::signals::until_interrupted;
use crate::{output, script, text};

const PROMPT: &str = "flightx> ";
const CONTINUATION: &str = "     ..> ";

pub(crate) async fn run(session: &mut Session) -> Outcome {
    note!(
        "flightx {}. End SQL with a semicolon. Type .help for help, .quit to leave.",
        env!("CARGO_PKG_VERSION")
    );
    // The editor draws on standard error and asks for the cursor's place on standard output.
    let can_edit =
        io::stdout().is_terminal() && io::stderr().is_terminal() && !text::is_dumb_terminal();
    let mut editor = can_edit.then(|| Editor::new(session.client().clone()));
    let mut plain = PlainReader::default();
    loop {
        let input = match &mut editor {
            None => plain.read().await?,
            Some(working) => match working.read().await? {
                Ok(input) => input,
                Err(error) => {
                    editor = None;
                    note!("\nLine editing is off, because it failed on this terminal: {error}");
                    continue;
                }
            },
        };
        let Some(input) = input else {
            return Ok(());
        };
        match until_interrupted(session.run_typed(as_command(&input))).await {
            Ok(Flow::Continue) => {}
            Ok(Flow::Quit) => return Ok(()),
            Err(Failure::ClosedPipe) => return Err(Failure::ClosedPipe),
            Err(failure) => {
                if failure == Failure::Interrupted {
                    // Rows may still be on their way to the screen, and `^C` stands on this line.
                    output::write(Vec::new()).await?;
                    note!("");
                }
                failure.report();
            }
        }
    }
}

/// The words that people try first in any shell work without their dot.
fn as_command(input: &str) -> &str {
    match input.trim().trim_end_matches(';').to_lowercase().as_str() {
        "help" | "?" => ".help",
        "quit" | "exit" => ".quit",
        _ => input,
    }
}

fn is_ready(input: &str) -> bool {
    script::is_complete(as_command(input))
}

/// Reads lines as the terminal gives them, where the editor cannot work.
#[derive(Default)]
struct PlainReader {
    /// A read cannot be cancelled, so one that Ctrl-C left behind serves the next prompt.
    pending: Option<JoinHandle<Option<io::Result<String>>>>,
}

impl PlainReader {
    /// `None` at the end of the input.
    async fn read(&mut self) -> Outcome<Option<String>> {
        let mut input = String::new();
        loop {
            let prompt = if input.is_empty() { PROMPT } else { CONTINUATION };
            let pending = (self.pending)
                .get_or_insert_with(|| tokio::task::spawn_blocking(|| io::stdin().lines().next()));
            let line = until_interrupted(async {
                let _ = io::stderr().write_all(prompt.as_bytes());
                Ok(pending.await.unwrap_or_else(|error| Some(Err(error.into()))))
            });
            let line = match line.await {
                Err(Failure::Interrupted) => {
                    note!("");
                    input.clear();
                    continue;
                }
                line => line?,
            };
            self.pending = None;
            let Some(line) = line else {
                note!("");
                return Ok(None);
            };
            input += &line.map_err(|error| Failure::new(format!("cannot read input: {error}")))?;
            if is_ready(&input) {
                return Ok(Some(input));
            }
            input.push('\n');
        }
    }
}
