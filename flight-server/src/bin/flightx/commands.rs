//! The dot commands of the shell and of scripts: their spellings and their help. The session
//! carries them out.

use std::path::PathBuf;

use clap::ValueEnum;

use crate::output::Format;

#[derive(Debug, PartialEq)]
pub(crate) enum DotCommand {
    Help,
    Tables,
    Describe(String),
    /// Without a value, each of these three shows the present one.
    Format(Option<Format>),
    MaxRows(Option<usize>),
    Timer(Option<bool>),
    Read(PathBuf),
    /// Without a file, results go to standard output again.
    Output(Option<PathBuf>),
    Quit,
}

/// Name, argument, psql's short form, and meaning.
pub(crate) const COMMANDS: [[&str; 4]; 9] = [
    ["help", "", "\\?", "show this help"],
    ["tables", "", "\\dt", "list the tables"],
    ["describe", "TABLE", "\\d", "list a table's columns"],
    ["format", "[FORMAT]", "", "show or set the format of results"],
    ["maxrows", "[N]", "", "rows shown at the prompt; 0 shows all"],
    ["timer", "[on|off]", "", "show how long each statement took"],
    ["read", "FILE", "\\i", "run the statements of a file"],
    ["output", "[FILE]", "\\o", "write results to a file; without one, stop"],
    ["quit", "", "\\q", "leave; so does Ctrl-D"],
];

pub(crate) fn help() -> String {
    let mut help = String::from("Commands start with . or \\ and need no semicolon:\n");
    for [name, argument, short, meaning] in COMMANDS {
        help += &format!("  {:<18}{short:<5}{meaning}\n", format!(".{name} {argument}"));
    }
    help + &format!("Formats: {}\n", Format::names().join(", "))
        + "
SQL ends with a semicolon, and may take several lines:
  SELECT * FROM 'lake/**/*.parquet';     query files by their path
  EXPLAIN [ANALYZE] SELECT ...;          the stages, and what moved between them
  SHOW TABLES | WORKERS | QUERIES | EXCHANGES;
  SET flightx.join_distribution = 'partitioned';

Tab completes, Ctrl-R searches the history, Ctrl-C cancels a query."
}

/// The file that `.read` or `.output` means: quotes are optional, and `~/` is the home folder.
pub(crate) fn path_of(argument: &str) -> PathBuf {
    let unquoted =
        ['\'', '"'].into_iter().find_map(|quote| argument.strip_prefix(quote)?.strip_suffix(quote));
    let path = unquoted.unwrap_or(argument);
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

impl DotCommand {
    /// `line` starts with its dot or backslash.
    pub(crate) fn parse(line: &str) -> Result<Self, String> {
        let line = line.trim_end().trim_end_matches(';');
        let (word, argument) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let name = word.get(1..).unwrap_or_default().to_lowercase();
        let argument = argument.trim();
        let lower = argument.to_lowercase();
        Ok(match (name.as_str(), lower.as_str()) {
            ("help" | "h" | "?", _) => Self::Help,
            ("quit" | "exit" | "q", "") => Self::Quit,
            ("tables" | "dt" | "d", "") => Self::Tables,
            ("describe" | "d", _) if !argument.is_empty() => Self::Describe(argument.into()),
            ("read" | "i", _) if !argument.is_empty() => Self::Read(path_of(argument)),
            ("output" | "o", "" | "stdout") => Self::Output(None),
            ("output" | "o", _) => Self::Output(Some(path_of(argument))),
            ("format", "") => Self::Format(None),
            ("format", _) => {
                Self::Format(Some(Format::from_str(argument, true).map_err(|_| {
                    let formats = Format::names().join(", ");
                    format!("there is no format '{argument}'; the formats are {formats}")
                })?))
            }
            ("maxrows", "") => Self::MaxRows(None),
            ("maxrows", _) => {
                Self::MaxRows(Some(argument.parse().map_err(|_| misuse(word, &name))?))
            }
            ("timer" | "timing", "") => Self::Timer(None),
            ("timer" | "timing", "on" | "off") => Self::Timer(Some(lower == "on")),
            _ => return Err(misuse(word, &name)),
        })
    }
}

fn misuse(word: &str, name: &str) -> String {
    let nearest = (COMMANDS.iter())
        .map(|command| (strsim::damerau_levenshtein(command[0], name), command))
        .min_by_key(|(distance, _)| *distance);
    match nearest {
        Some((0, [name, argument, ..])) => format!("usage: .{name} {argument}"),
        Some((1..=2, [name, ..])) => format!("there is no command {word}; did you mean .{name}?"),
        _ => format!("there is no command {word} like this; .help lists the commands"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_spellings_mean_the_same() {
        for line in [".format CSV", "\\format  csv;"] {
            let expected = DotCommand::Format(Some(Format::Csv));
            assert_eq!(DotCommand::parse(line), Ok(expected));
        }
        for line in [".read My File.sql", "\\i 'My File.sql'"] {
            let expected = DotCommand::Read("My File.sql".into());
            assert_eq!(DotCommand::parse(line), Ok(expected));
        }
    }

    #[test]
    fn a_slip_gets_the_nearest_command() {
        let error = |line| DotCommand::parse(line).unwrap_err();
        assert!(error(".tabels").ends_with("did you mean .tables?"));
        assert_eq!(error(".timer maybe"), "usage: .timer [on|off]");
        assert!(error(".").contains(".help"));
    }
}
