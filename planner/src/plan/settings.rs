//! The `flightx.*` settings of a SQL session. `docs/settings.md` describes them for users.
//!
//! They are an extension of DataFusion's configuration, so SHOW lists them with DataFusion's own, and
//! they travel to the workers in the same way. To add one, add a field below, with a type that can be
//! parsed from text and printed back.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::config::{
    ConfigExtension, ConfigField, ConfigOptions, ExtensionOptions, Visit,
};
use datafusion::common::{DataFusionError, Result, extensions_options};
use datafusion::execution::runtime_env::RuntimeEnv;
use flightx_exchange::Compression;
use flightx_tables::units::{exact_size, parse_duration, parse_size};

const MAX_DRIVERS: usize = 1024;

extensions_options! {
    /// The settings of one SQL session.
    pub struct Settings {
        /// Limit of a task's output buffer
        pub output_buffer_size: Size<1>, default = Size(32 << 20)
        /// Limit of an exchange client, and of a local exchange
        pub exchange_buffer_size: Size<1>, default = Size(32 << 20)
        /// Largest page that an exchange builds
        pub page_size: Size<1, { 128 << 20 }>, default = Size(1 << 20)
        /// automatic, broadcast or partitioned
        pub join_distribution: Word<JoinDistribution>, default = Word(JoinDistribution::Automatic)
        /// Largest build side to broadcast
        pub broadcast_limit: Size<0>, default = Size(32 << 20)
        /// auto, none, lz4 or zstd
        pub compression: Word<Compression>, default = Word(Compression::Auto)
        /// Filters from joins to scans
        pub runtime_filters: Flag, default = Flag(true)
        /// Bytes of files per scan task
        pub min_split_size: Size<0>, default = Size(4 << 20)
        /// Drivers per task; auto is the workers' cores
        pub drivers: Word<Drivers>, default = Word(Drivers::Auto)
        /// Where named exchanges are served: coordinator or workers
        pub serve_from: Word<ServeFrom>, default = Word(ServeFrom::Coordinator)
        /// one, or workers for an endpoint on each
        pub result_endpoints: Word<ResultEndpoints>, default = Word(ResultEndpoints::One)
        /// What runs again when a worker is lost: query, task or none
        pub retry: Word<Retry>, default = Word(Retry::Query)
        /// A query that runs longer fails
        pub query_timeout: Word<Timeout>, default = Word(Timeout(None))
        /// A query whose client reads nothing for this long fails
        pub client_timeout: Word<Timeout>, default = Word(Timeout(None))
        /// Not a setting: the planner fills in the size of the cluster, for the optimizer's rules.
        pub workers: Unlisted<usize>, default = Unlisted(1)
        /// Nor is this: it is how those rules reach the files.
        pub runtime: Unlisted<Option<Arc<RuntimeEnv>>>, default = Unlisted(None)
    }
}

impl ConfigExtension for Settings {
    const PREFIX: &'static str = "flightx";
}

impl Settings {
    pub fn of(options: &ConfigOptions) -> Self {
        options.extensions.get::<Self>().cloned().unwrap_or_default()
    }

    /// Whether even the smallest tables are planned as large ones would be.
    pub fn spreads_always(&self) -> bool {
        self.min_split_size.0 == 0
    }

    /// The defaults after `SET variable = value`, or why that is wrong, in words that name the setting.
    pub fn check(variable: &str, value: &str) -> Result<Self> {
        let mut scratch = Self::default();
        let known: Vec<_> = scratch.entries().into_iter().map(|entry| entry.key).collect();
        let why = match variable.split_once('.').filter(|_| known.iter().any(|k| k == variable)) {
            None => format!("there is no such setting; there are {}", known.join(", ")),
            Some((_, name)) => match ConfigField::set(&mut scratch, name, value) {
                Ok(()) => return Ok(scratch),
                Err(error) => error.message().into_owned(),
            },
        };
        Err(refusal(format!("cannot set {variable} to '{value}': {why}")))
    }
}

fn refusal(why: impl Display) -> DataFusionError {
    DataFusionError::Configuration(why.to_string())
}

/// DataFusion lists an extension's keys as they are given, without the extension's prefix.
fn list(visitor: &mut impl Visit, name: &str, value: impl Display, description: &'static str) {
    visitor.some(&format!("{}.{name}", Settings::PREFIX), value, description);
}

/// Bytes, from `LEAST` to `MOST`.
#[derive(Clone, Copy, Debug)]
pub struct Size<const LEAST: usize, const MOST: usize = { usize::MAX }>(pub usize);

impl<const LEAST: usize, const MOST: usize> ConfigField for Size<LEAST, MOST> {
    fn visit<V: Visit>(&self, visitor: &mut V, name: &str, description: &'static str) {
        list(visitor, name, exact_size(self.0), description);
    }

    fn set(&mut self, _: &str, value: &str) -> Result<()> {
        let bytes = parse_size(value).map_err(refusal)?;
        if bytes < LEAST {
            return Err(refusal(format!("it must be above {}", LEAST - 1)));
        } else if bytes > MOST {
            return Err(refusal(format!("the most is {}", exact_size(MOST))));
        }
        self.0 = bytes;
        Ok(())
    }
}

/// A value that is written as one word, in any letter case.
#[derive(Clone, Copy, Debug)]
pub struct Word<T>(pub T);

impl<T: FromStr<Err: Display> + Display> ConfigField for Word<T> {
    fn visit<V: Visit>(&self, visitor: &mut V, name: &str, description: &'static str) {
        list(visitor, name, &self.0, description);
    }

    fn set(&mut self, _: &str, value: &str) -> Result<()> {
        self.0 = value.trim().to_ascii_lowercase().parse().map_err(refusal)?;
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Flag(pub bool);

impl ConfigField for Flag {
    fn visit<V: Visit>(&self, visitor: &mut V, name: &str, description: &'static str) {
        list(visitor, name, self.0, description);
    }

    fn set(&mut self, _: &str, value: &str) -> Result<()> {
        let word = value.trim().to_ascii_lowercase();
        self.0 = word.parse().map_err(|_| refusal("use true or false"))?;
        Ok(())
    }
}

/// A value that SHOW does not list and SET cannot change.
#[derive(Clone, Copy, Debug)]
pub struct Unlisted<T>(pub T);

impl<T> ConfigField for Unlisted<T> {
    fn visit<V: Visit>(&self, _: &mut V, _: &str, _: &'static str) {}

    fn set(&mut self, _: &str, _: &str) -> Result<()> {
        Err(refusal("there is no such setting"))
    }
}

/// An enum whose values are written as their names in lower case. `$advice` is for any other word.
macro_rules! choice {
    ($name:ident: $($value:ident)|+, $advice:literal) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($value),+
        }

        impl FromStr for $name {
            type Err = &'static str;

            fn from_str(word: &str) -> Result<Self, Self::Err> {
                [$(Self::$value),+].into_iter().find(|it| it.to_string() == word).ok_or($advice)
            }
        }

        impl Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&format!("{self:?}").to_lowercase())
            }
        }
    };
}

choice!(JoinDistribution: Automatic | Broadcast | Partitioned, "use automatic, broadcast or partitioned");
choice!(ServeFrom: Coordinator | Workers, "use coordinator or workers");
choice!(ResultEndpoints: One | Workers, "use one or workers");
choice!(Retry: Query | Task | None, "use query, task or none");

/// A time, or `off`.
#[derive(Clone, Copy, Debug)]
pub struct Timeout(pub Option<Duration>);

impl FromStr for Timeout {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        if word == "off" {
            return Ok(Self(None));
        }
        let time = parse_duration(word).map_err(|why| format!("{why}, or use off"))?;
        Ok(Self(Some(time).filter(|time| !time.is_zero())))
    }
}

impl Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            None => f.write_str("off"),
            Some(time) => write!(f, "{}s", time.as_secs_f64()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drivers {
    /// As many as the smallest worker has cores.
    Auto,
    Fixed(usize),
}

impl Drivers {
    pub fn fixed(self) -> Option<usize> {
        match self {
            Self::Auto => None,
            Self::Fixed(drivers) => Some(drivers),
        }
    }
}

impl FromStr for Drivers {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        match word.parse() {
            Ok(drivers @ 1..=MAX_DRIVERS) => Ok(Self::Fixed(drivers)),
            _ if word == "auto" => Ok(Self::Auto),
            _ => Err(format!("use 1 to {MAX_DRIVERS}, or auto")),
        }
    }
}

impl Display for Drivers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Fixed(drivers) => drivers.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(options: &ConfigOptions) -> Vec<(String, String)> {
        let entries = Settings::of(options).entries().into_iter();
        entries.map(|entry| (entry.key, entry.value.unwrap())).collect()
    }

    #[test]
    fn every_setting_takes_a_new_value_and_leaves_the_others_alone() {
        let changes = [
            ("flightx.output_buffer_size", "3 mib", "3MiB"),
            ("flightx.exchange_buffer_size", "1000", "1000B"),
            ("flightx.page_size", "64K", "64KiB"),
            ("flightx.join_distribution", " Broadcast ", "broadcast"),
            ("flightx.broadcast_limit", "0", "0B"),
            ("flightx.compression", "ZSTD", "zstd"),
            ("flightx.runtime_filters", "False", "false"),
            ("flightx.min_split_size", "1TiB", "1TiB"),
            ("flightx.drivers", "7", "7"),
            ("flightx.serve_from", "Workers", "workers"),
            ("flightx.result_endpoints", "workers", "workers"),
            ("flightx.retry", "None", "none"),
            ("flightx.query_timeout", "1.5m", "90s"),
            ("flightx.client_timeout", "250ms", "0.25s"),
        ];
        let mut options = ConfigOptions::default();
        options.extensions.insert(Settings::default());
        let mut expected = shown(&options);
        assert_eq!(expected.len(), changes.len(), "each setting needs a change above");
        for (index, (name, written, read)) in changes.into_iter().enumerate() {
            assert_ne!(expected[index].1, read, "{name} has that value already");
            expected[index] = (name.to_owned(), read.to_owned());
            options.set(name, written).unwrap();
            assert_eq!(shown(&options), expected);
        }
    }

    #[test]
    fn a_refusal_names_the_setting_the_value_and_the_cause() {
        for (name, value, cause) in [
            ("flightx.page_size", "0", "it must be above 0"),
            ("flightx.page_size", "129MiB", "the most is 128MiB"),
            ("flightx.drivers", "1025", "use 1 to 1024, or auto"),
            ("flightx.runtime_filters", "1", "use true or false"),
            ("flightx.workers", "2", "there is no such setting; there are flightx.output"),
            ("flightx.page_size.more", "1", "there is no such setting"),
        ] {
            let error = Settings::check(name, value).unwrap_err().to_string();
            assert!(error.contains(&format!("cannot set {name} to '{value}': {cause}")), "{error}");
        }
    }
}
