//! The `flightx.*` settings of a SQL session, and sizes as people write them.

use std::any::Any;

use datafusion::common::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::common::{DataFusionError, Result};
use flightx_exchange::Compression;
use serde::{Deserialize, Serialize};

const MAX_DRIVERS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JoinDistribution {
    Automatic,
    Broadcast,
    Partitioned,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub output_buffer_size: usize,
    pub exchange_buffer_size: usize,
    pub page_size: usize,
    pub join_distribution: JoinDistribution,
    pub broadcast_limit: usize,
    pub compression: Compression,
    pub runtime_filters: bool,
    pub min_split_size: usize,
    /// `None` stands for the workers' cores.
    pub drivers: Option<usize>,
    /// Not a setting: the planner fills in the size of the cluster, for the optimizer's rules.
    pub workers: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            output_buffer_size: 32 << 20,
            exchange_buffer_size: 32 << 20,
            page_size: 1 << 20,
            join_distribution: JoinDistribution::Automatic,
            broadcast_limit: 32 << 20,
            compression: Compression::Auto,
            runtime_filters: true,
            min_split_size: 4 << 20,
            drivers: None,
            workers: 1,
        }
    }
}

impl Settings {
    pub fn of(options: &ConfigOptions) -> Self {
        options.extensions.get::<Self>().cloned().unwrap_or_default()
    }

    /// Shrinks pages and buffers to what suits a node with this memory limit.
    pub fn within(mut self, memory_bytes: usize) -> Self {
        self.page_size = self.page_size.min((memory_bytes / 512).max(1));
        self.output_buffer_size = self.output_buffer_size.min((memory_bytes / 16).max(1));
        self.exchange_buffer_size = self.exchange_buffer_size.min((memory_bytes / 16).max(1));
        self
    }

    /// Shrinks the buffers that a task has on the result's way to the client: its output, and for
    /// the root also its inputs. That way has one lane and no skew to absorb, and whatever waits
    /// there for a slow client is only memory lost.
    pub fn toward_client(mut self, is_root: bool) -> Self {
        let short = |bytes: usize| (bytes / 8).max(4 << 20).min(bytes);
        self.output_buffer_size = short(self.output_buffer_size);
        if is_root {
            self.exchange_buffer_size = short(self.exchange_buffer_size);
        }
        self
    }

    fn assign(&mut self, name: &str, value: &str) -> std::result::Result<(), String> {
        let word = value.trim().to_ascii_lowercase();
        let room = || match parse_size(value)? {
            0 => Err("it must be above 0".to_owned()),
            bytes => Ok(bytes),
        };
        match name {
            "output_buffer_size" => self.output_buffer_size = room()?,
            "exchange_buffer_size" => self.exchange_buffer_size = room()?,
            "page_size" => match room()? {
                bytes if bytes > 128 << 20 => return Err("the most is 128MiB".to_owned()),
                bytes => self.page_size = bytes,
            },
            "broadcast_limit" => self.broadcast_limit = parse_size(value)?,
            "min_split_size" => self.min_split_size = parse_size(value)?,
            "compression" => self.compression = word.parse().map_err(|e| format!("{e}"))?,
            "runtime_filters" => {
                self.runtime_filters = word.parse().map_err(|_| "use true or false")?;
            }
            "join_distribution" => {
                self.join_distribution = match word.as_str() {
                    "automatic" => JoinDistribution::Automatic,
                    "broadcast" => JoinDistribution::Broadcast,
                    "partitioned" => JoinDistribution::Partitioned,
                    _ => return Err("use automatic, broadcast or partitioned".to_owned()),
                }
            }
            "drivers" if word == "auto" => self.drivers = None,
            "drivers" => {
                let drivers = word.parse().ok().filter(|n| (1..=MAX_DRIVERS).contains(n));
                self.drivers = Some(drivers.ok_or(format!("use 1 to {MAX_DRIVERS}, or auto"))?);
            }
            _ => {
                let names: Vec<_> = self.entries().into_iter().map(|entry| entry.key).collect();
                return Err(format!("there is no such setting; there are {}", names.join(", ")));
            }
        }
        Ok(())
    }
}

impl ConfigExtension for Settings {
    const PREFIX: &'static str = "flightx";
}

impl ExtensionOptions for Settings {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        self.assign(name, value).map_err(|why| {
            DataFusionError::Configuration(format!("cannot set flightx.{name} to '{value}': {why}"))
        })
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        let entry = |name: &str, value: String, description| ConfigEntry {
            key: format!("flightx.{name}"),
            value: Some(value),
            description,
        };
        let size = |name, bytes, description| entry(name, exact_size(bytes), description);
        let joins = format!("{:?}", self.join_distribution).to_lowercase();
        let drivers = self.drivers.map_or("auto".to_owned(), |drivers| drivers.to_string());
        vec![
            size("output_buffer_size", self.output_buffer_size, "Limit of a task's output buffer"),
            size(
                "exchange_buffer_size",
                self.exchange_buffer_size,
                "Limit of an exchange client, and of a local exchange",
            ),
            size("page_size", self.page_size, "Largest page that an exchange builds"),
            entry("join_distribution", joins, "automatic, broadcast or partitioned"),
            size("broadcast_limit", self.broadcast_limit, "Largest build side to broadcast"),
            entry("compression", self.compression.to_string(), "auto, none, lz4 or zstd"),
            entry(
                "runtime_filters",
                self.runtime_filters.to_string(),
                "Filters from joins to scans",
            ),
            size("min_split_size", self.min_split_size, "Bytes of files per scan task"),
            entry("drivers", drivers, "Drivers per task; auto is the workers' cores"),
        ]
    }
}

const BINARY_UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// Reads `512`, `64KiB` or `1.5 GB`. `K`, `M`, `G` and `T` alone are binary, and with `B` decimal.
pub fn parse_size(text: &str) -> std::result::Result<usize, String> {
    let wrong = || format!("'{text}' is not a size such as 512KiB, 32MiB or 2GB");
    let trimmed = text.trim();
    let digits = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(trimmed.len());
    let (number, unit) = trimmed.split_at(digits);
    let unit = unit.trim_start().to_ascii_lowercase();
    let (prefix, suffix) = unit.split_at(usize::from(unit.starts_with(['k', 'm', 'g', 't'])));
    let power =
        ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix).ok_or_else(wrong)?;
    let base: f64 = match suffix {
        "" => 1024.0,
        "ib" if power > 0 => 1024.0,
        "b" => 1000.0,
        _ => return Err(wrong()),
    };
    let bytes = number.parse::<f64>().map_err(|_| wrong())? * base.powi(power as i32);
    // Exact in a double, and far from overflowing in sums.
    if bytes > (1_u64 << 52) as f64 {
        return Err(format!("'{text}' is too large a size"));
    }
    Ok(bytes as usize)
}

/// A size to three figures, such as `1.50 MiB`.
pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).min(BINARY_UNITS.len() - 1);
    let value = bytes as f64 / (1_u64 << (10 * power)) as f64;
    let decimals = match value {
        _ if power == 0 => 0,
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$} {}", BINARY_UNITS[power])
}

/// A size that [`parse_size`] reads back to the byte.
fn exact_size(bytes: usize) -> String {
    let power = (bytes.max(1).trailing_zeros() as usize / 10).min(BINARY_UNITS.len() - 1);
    format!("{}{}", bytes >> (10 * power), BINARY_UNITS[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in
            [("0", 0), ("64KiB", 65_536), (" 1.5 gb ", 1_500_000_000), ("2M", 2 << 20), ("7B", 7)]
        {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in
            ["", "MiB", "-1", "1e9", "1.2.3", "5 apples", "1iB", "NaN", "9999999TiB", "1 ké"]
        {
            assert!(parse_size(text).unwrap_err().contains(text), "{text}");
        }
    }

    /// Every string of up to five of these pieces is refused, or read to a size that round-trips.
    #[test]
    fn no_size_panics() {
        let pieces = ["", "0", "9999999999", ".", " ", "k", "T", "i", "B", "é", "-"];
        let mut accepted = 0;
        for mut code in 0..pieces.len().pow(5) {
            let piece = |_| pieces[(code % pieces.len(), code /= pieces.len()).0];
            if let Ok(bytes) = parse_size(&(0..5).map(piece).collect::<String>()) {
                assert_eq!(parse_size(&exact_size(bytes)), Ok(bytes));
                accepted += 1;
            }
        }
        assert!(accepted > 1000);
    }

    #[test]
    fn every_setting_reads_back_its_own_value() {
        let mut settings = Settings::default();
        for entry in Settings::default().entries() {
            settings.set(&entry.key["flightx.".len()..], &entry.value.unwrap()).unwrap();
        }
        assert_eq!(settings, Settings::default());
    }
}
