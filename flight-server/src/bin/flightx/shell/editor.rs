//! The line editor: keys, prompt and history. It leaves the terminal as it found it, also when the
//! shell is terminated in the middle of a line.

use std::borrow::Cow;
use std::fs::{self, OpenOptions};
use std::io;
use std::sync::Arc;

use etcetera::BaseStrategy;
use flightx::Client;
use nu_ansi_term::Color;
use parking_lot::Mutex;
use reedline::{
    ColumnarMenu, EditCommand, Emacs, FileBackedHistory, KeyCode, KeyModifiers, MenuBuilder,
    PromptEditMode, PromptHistorySearch, PromptHistorySearchStatus, Reedline, ReedlineEvent,
    ReedlineMenu, Signal, ValidationResult,
};

use super::complete::{Completer, SharedCatalog};
use super::highlight::Highlighter;
use super::{CONTINUATION, PROMPT};
use crate::failure::{Outcome, blocking};
use crate::text;

const HISTORY_ENTRIES: usize = 10_000;
const MENU: &str = "completions";

pub(super) struct Editor {
    reedline: Arc<Mutex<Reedline>>,
    catalog: SharedCatalog,
}

impl Editor {
    pub(super) fn new(client: Client) -> Self {
        let mut keys = reedline::default_emacs_keybindings();
        let tab = vec![ReedlineEvent::Menu(MENU.into()), ReedlineEvent::MenuNext];
        keys.add_binding(KeyModifiers::NONE, KeyCode::Tab, ReedlineEvent::UntilFound(tab));
        keys.add_binding(KeyModifiers::SHIFT, KeyCode::BackTab, ReedlineEvent::MenuPrevious);
        let newline = ReedlineEvent::Edit(vec![EditCommand::InsertNewline]);
        keys.add_binding(KeyModifiers::ALT, KeyCode::Enter, newline);

        let catalog = SharedCatalog::default();
        let menu = ColumnarMenu::default().with_name(MENU).with_marker("");
        let mut reedline = Reedline::create()
            .with_edit_mode(Box::new(Emacs::new(keys)))
            .with_validator(Box::new(Validator))
            .with_highlighter(Box::new(Highlighter))
            .with_completer(Box::new(Completer::new(client, catalog.clone())))
            .with_menu(ReedlineMenu::EngineCompleter(Box::new(menu)))
            .with_quick_completions(true)
            .with_partial_completions(true)
            .with_history_exclusion_prefix(Some(" ".into()))
            .with_ansi_colors(text::wants_color())
            .use_bracketed_paste(true);
        match history() {
            Ok(history) => reedline = reedline.with_history(Box::new(history)),
            Err(error) => note!("The history will not be saved: {error}"),
        }
        Self { reedline: Arc::new(Mutex::new(reedline)), catalog }
    }

    /// `None` after Ctrl-D. The inner error means that this terminal cannot be edited on.
    pub(super) async fn read(&mut self) -> Outcome<io::Result<Option<String>>> {
        // The last statement, or another client, may have changed the tables.
        self.catalog.lock().take();
        let reedline = Arc::clone(&self.reedline);
        blocking(move || {
            let mut reedline = reedline.lock();
            loop {
                match reedline.read_line(&Prompt)? {
                    Signal::Success(input) => {
                        // Saved now, so that a killed shell loses nothing. A full disk is no reason
                        // to refuse the statement.
                        let _ = reedline.sync_history();
                        return Ok(Some(input));
                    }
                    Signal::CtrlD => return Ok(None),
                    _ => {}
                }
            }
        })
        .await
    }
}

impl Drop for Editor {
    fn drop(&mut self) {
        if crossterm::terminal::is_raw_mode_enabled().unwrap_or(false) {
            let _ = crossterm::terminal::disable_raw_mode();
            let _ = crossterm::execute!(io::stdout(), crossterm::event::DisableBracketedPaste);
            note!("");
        }
    }
}

/// Only its owner may read the file: statements can hold keys and private values.
fn history() -> Result<FileBackedHistory, String> {
    let folders = etcetera::choose_base_strategy().map_err(|error| error.to_string())?;
    let folder = (folders.state_dir().unwrap_or_else(|| folders.data_dir())).join("flightx");
    let path = folder.join("history");
    let failed = |error: &dyn std::fmt::Display| format!("{}: {error}", path.display());
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    fs::create_dir_all(&folder)
        .and_then(|()| options.create(true).append(true).open(&path))
        .map_err(|error| failed(&error))?;
    FileBackedHistory::with_file(HISTORY_ENTRIES, path.clone()).map_err(|error| failed(&error))
}

struct Validator;

impl reedline::Validator for Validator {
    fn validate(&self, input: &str) -> ValidationResult {
        if super::is_ready(input) {
            ValidationResult::Complete
        } else {
            ValidationResult::Incomplete
        }
    }
}

struct Prompt;

impl reedline::Prompt for Prompt {
    fn render_prompt_left(&self) -> Cow<'_, str> {
        PROMPT.into()
    }

    fn render_prompt_right(&self) -> Cow<'_, str> {
        "".into()
    }

    fn render_prompt_indicator(&self, _mode: PromptEditMode) -> Cow<'_, str> {
        "".into()
    }

    fn render_prompt_multiline_indicator(&self) -> Cow<'_, str> {
        CONTINUATION.into()
    }

    fn render_prompt_history_search_indicator(&self, search: PromptHistorySearch) -> Cow<'_, str> {
        let label = match search.status {
            PromptHistorySearchStatus::Passing => "search",
            PromptHistorySearchStatus::Failing => "not found",
        };
        format!("({label}: {}) ", search.term).into()
    }

    fn get_prompt_color(&self) -> Color {
        Color::Cyan
    }

    fn get_prompt_multiline_color(&self) -> Color {
        Color::Cyan
    }
}
