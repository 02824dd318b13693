//! Taking turns, and summing up the runs.

use std::fmt;

use crate::Result;

/// One figure from each run.
#[derive(Clone, Debug)]
pub struct Runs(Vec<f64>);

impl Runs {
    pub fn of<T>(runs: &[T], figure: impl Fn(&T) -> f64) -> Self {
        let mut figures = Vec::from_iter(runs.iter().map(figure));
        figures.sort_by(f64::total_cmp);
        Self(figures)
    }

    pub fn median(&self) -> f64 {
        (self.0[self.0.len() / 2] + self.0[(self.0.len() - 1) / 2]) / 2.0
    }

    pub fn highest(&self) -> f64 {
        self.0[self.0.len() - 1]
    }
}

impl fmt::Display for Runs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2} ({:.2} to {:.2})", self.median(), self.0[0], self.highest())
    }
}

/// Runs each of `N` contenders `rounds` times. Another one goes first in each round, so that neither
/// a slow minute nor a neighbour's leftovers in the cache favour one of them.
pub async fn interleave<const N: usize, T>(
    rounds: usize,
    mut run: impl AsyncFnMut(usize) -> Result<T>,
) -> Result<[Vec<T>; N]> {
    let mut runs = std::array::from_fn(|_| Vec::new());
    for round in 0..rounds {
        for contender in (0..N).map(|turn| (round + turn) % N) {
            let outcome = run(contender).await?;
            runs[contender].push(outcome);
        }
    }
    Ok(runs)
}

/// A contender that loses rows has not won.
pub fn check_rows(delivered: usize, expected: usize) -> Result<()> {
    if delivered != expected {
        return Err(format!("{delivered} of {expected} rows were delivered").into());
    }
    Ok(())
}

pub fn mebibytes(bytes: f64) -> String {
    format!("{:.1}", bytes / f64::from(1 << 20))
}

/// The CPU time that a process has used, in ticks of 10 ms. Linux only.
pub fn cpu_seconds(pid: u32) -> Result<f64> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let ticks = after_name.split_whitespace().skip(11).take(2).map(str::parse::<f64>);
    Ok(ticks.sum::<std::result::Result<f64, _>>()? / 100.0)
}

/// The most memory that this process has had resident. Linux only.
pub fn peak_resident_bytes() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = line.and_then(|line| line.split_whitespace().next()).ok_or("no VmHWM")?;
    Ok(kibibytes.parse::<usize>()? << 10)
}
