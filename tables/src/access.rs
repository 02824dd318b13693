//! What SQL may read and write.
//!
//! Paths are judged by where they lead, after `..` and symbolic links, and again at each use. A
//! refusal depends only on that, never on whether something is there.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};

use crate::location::{Glob, Location};

#[derive(Clone, Debug)]
pub struct Access {
    restricted: bool,
    readable: Arc<Vec<Grant>>,
    writable: Arc<Vec<Grant>>,
}

#[derive(Clone, Debug)]
struct Grant {
    bucket: Option<String>,
    /// Resolved when granted, so that replacing it with a link later grants nothing new.
    root: PathBuf,
    glob: Glob,
}

impl Grant {
    fn new(location: &str) -> Result<Self> {
        let location = Location::parse(location)?;
        let root = location.real_root();
        if !root.has_root() {
            return plan_err!("'{}' is a loop of symbolic links", location.written);
        }
        Ok(Self { root, bucket: location.bucket, glob: location.glob })
    }

    fn covers(&self, location: &Location, real: &Path) -> bool {
        self.bucket == location.bucket
            && real.strip_prefix(&self.root).is_ok_and(|rest| self.glob.matches(rest))
    }
}

impl Access {
    /// Everything that the process's user may do.
    pub fn unrestricted() -> Self {
        Self { restricted: false, ..Self::restricted() }
    }

    /// Nothing, until it is allowed.
    pub fn restricted() -> Self {
        Self { restricted: true, readable: Arc::default(), writable: Arc::default() }
    }

    /// Allows reading a file, everything under a folder, or what a glob matches.
    pub fn allow_read(&mut self, location: &str) -> Result<()> {
        Arc::make_mut(&mut self.readable).push(Grant::new(location)?);
        Ok(())
    }

    /// Allows writing there. Reading it back takes `allow_read` as well.
    pub fn allow_write(&mut self, location: &str) -> Result<()> {
        Arc::make_mut(&mut self.writable).push(Grant::new(location)?);
        Ok(())
    }

    pub fn is_restricted(&self) -> bool {
        self.restricted
    }

    /// Whether `real`, a path free of links in `location`'s store, may be read with all below it.
    pub(crate) fn may_read(&self, location: &Location, real: &Path) -> bool {
        !self.restricted || self.readable.iter().any(|g| g.covers(location, real))
    }

    /// Returns where `location`'s root leads, if it may be listed. Links below it are still to check.
    pub(crate) fn check_read(&self, location: &Location) -> Result<PathBuf> {
        let real = location.real_root();
        let same_glob =
            |g: &Grant| g.bucket == location.bucket && g.root == real && g.glob == location.glob;
        if self.may_read(location, &real) || self.readable.iter().any(same_glob) {
            Ok(real)
        } else {
            Err(read_refused(&location.written))
        }
    }

    /// Returns where `location` leads, if it may be written.
    pub(crate) fn check_write(&self, location: &Location) -> Result<PathBuf> {
        let real = location.real_root();
        if !self.restricted || self.writable.iter().any(|g| g.covers(location, &real)) {
            Ok(real)
        } else {
            plan_err!(
                "writing to '{}' is not allowed: this server writes only under --allow-write",
                location.written
            )
        }
    }
}

pub(crate) fn read_refused(path: &str) -> DataFusionError {
    plan_datafusion_err!(
        "reading '{path}' is not allowed: this server reads only under the paths of its tables \
         and --allow-read"
    )
}
