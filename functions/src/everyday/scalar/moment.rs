//! A date or a timestamp as kernels see it, whatever its unit and zone.

use arrow::array::timezone::Tz;
use arrow::datatypes::TimeUnit;
use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, Offset, TimeDelta, TimeZone};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};

/// Well inside chrono's range, so that moving a moment by a zone's offset cannot overflow.
const MAX_YEAR: i32 = 250_000;

#[derive(Clone, Copy)]
pub(crate) struct Moment {
    /// In UTC if there is a zone.
    instant: NaiveDateTime,
    zone: Option<Tz>,
}

pub(crate) fn out_of_range() -> DataFusionError {
    exec_datafusion_err!("the date or time is out of range")
}

pub(super) fn ticks_per_second(unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    }
}

impl Moment {
    /// `instant` is the outcome of checked arithmetic, and `None` is an error.
    pub fn new(instant: Option<NaiveDateTime>, zone: Option<Tz>) -> Result<Self> {
        let instant = instant.filter(|instant| instant.year().abs() <= MAX_YEAR);
        Ok(Self { instant: instant.ok_or_else(out_of_range)?, zone })
    }

    pub fn from_date(date: Option<NaiveDate>) -> Result<Self> {
        Self::new(date.map(NaiveDateTime::from), None)
    }

    /// From a count of `unit` since 1970.
    pub fn from_ticks(ticks: i64, unit: TimeUnit, zone: Option<Tz>) -> Result<Self> {
        let per_second = ticks_per_second(unit);
        let nanos = ticks.rem_euclid(per_second) * (1_000_000_000 / per_second);
        let instant = DateTime::from_timestamp(ticks.div_euclid(per_second), nanos as u32);
        Self::new(instant.map(|instant| instant.naive_utc()), zone)
    }

    /// The count of `unit` since 1970, rounded down.
    pub fn ticks(self, unit: TimeUnit) -> Result<i64> {
        let nanos_per_tick = 1_000_000_000 / ticks_per_second(unit);
        i64::try_from(self.nanos().div_euclid(nanos_per_tick.into())).map_err(|_| out_of_range())
    }

    /// The nanoseconds since 1970.
    pub fn nanos(self) -> i128 {
        let utc = self.instant.and_utc();
        i128::from(utc.timestamp()) * 1_000_000_000 + i128::from(utc.timestamp_subsec_nanos())
    }

    pub fn zone(self) -> Option<Tz> {
        self.zone
    }

    /// The time in UTC, without a zone.
    pub fn without_zone(self) -> Self {
        Self { zone: None, ..self }
    }

    /// What the clocks of its zone show.
    pub fn local(self) -> NaiveDateTime {
        match self.zone {
            Some(zone) => zone.from_utc_datetime(&self.instant).naive_local(),
            None => self.instant,
        }
    }

    /// The moment when the clocks of this one's zone show `local`.
    ///
    /// A time that the clocks skip is moved on by the gap, and one that they repeat is the later one.
    pub fn with_local(self, local: Option<NaiveDateTime>) -> Result<Self> {
        let wall = Self::new(local, None)?;
        let Some(zone) = self.zone else { return Ok(wall) };
        let offset = zone.offset_from_local_datetime(&wall.instant).latest();
        let before_gap = || zone.offset_from_utc_datetime(&(wall.instant - TimeDelta::days(1)));
        let offset = offset.unwrap_or_else(before_gap).fix();
        Self::new(wall.instant.checked_sub_offset(offset), self.zone)
    }

    pub fn plus_nanos(self, nanos: i128) -> Result<Self> {
        let seconds = i64::try_from(nanos.div_euclid(1_000_000_000)).ok();
        let rest = nanos.rem_euclid(1_000_000_000) as u32;
        let delta = seconds.and_then(|seconds| TimeDelta::new(seconds, rest));
        Self::new(delta.and_then(|delta| self.instant.checked_add_signed(delta)), self.zone)
    }
}
