//! What a user means by a path: a file, a folder or a glob, on this machine or in an S3 bucket.
//!
//! Plain paths and `s3://` URLs are taken letter for letter, so `%` and `#` mean themselves.

use std::path::{Component, Path, PathBuf};

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::execution::object_store::ObjectStoreUrl;
use globset::{GlobBuilder, GlobMatcher};
use object_store::path::Path as StorePath;

use crate::hive::unescape;

/// As many links as Linux follows in one path.
const MAX_LINKS: usize = 40;

const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];

#[derive(Clone, Debug)]
pub(crate) struct Location {
    /// As the user wrote it, for messages.
    pub written: String,
    /// `None` for the local file system.
    pub bucket: Option<String>,
    /// Absolute, and free of wildcards. In a bucket, `/` followed by the key.
    pub root: PathBuf,
    /// What must follow `root`. Empty for a plain file or folder.
    pub glob: Glob,
}

impl Location {
    pub fn parse(written: &str) -> Result<Self> {
        let (bucket, path) = split_scheme(written)?;
        // Judged by the text alone, or the answer would tell whether a name like `a[1]` exists.
        if let Some((_, tail)) = unescape(written).split_once(WILDCARDS)
            && tail.split('/').any(|name| name == "..")
        {
            return plan_err!("'{written}': '..' cannot follow a wildcard");
        }
        let mut root = PathBuf::new();
        let mut rest = Vec::new();
        for part in path.components() {
            let name = part.as_os_str().to_string_lossy();
            // `report [final].parquet` is a file if it exists, and a pattern if not.
            let wild = || match bucket {
                Some(_) => name.contains(['*', '?']),
                None => name.contains(WILDCARDS) && root.join(part).symlink_metadata().is_err(),
            };
            if rest.is_empty() && !wild() {
                root.push(part);
            } else {
                rest.push(Step::parse(&name));
            }
        }
        Ok(Self { written: written.to_owned(), bucket, root, glob: Glob(rest) })
    }

    /// A location in which no character is a wildcard.
    pub fn literal(written: &str) -> Result<Self> {
        let (bucket, root) = split_scheme(written)?;
        Ok(Self { written: written.to_owned(), bucket, root, glob: Glob::default() })
    }

    pub fn store_url(&self) -> Result<ObjectStoreUrl> {
        match &self.bucket {
            Some(bucket) => ObjectStoreUrl::parse(format!("s3://{bucket}")),
            None => Ok(ObjectStoreUrl::local_filesystem()),
        }
    }

    /// Where `root` leads at this moment.
    pub fn real_root(&self) -> PathBuf {
        match self.bucket {
            Some(_) => self.root.clone(),
            None => follow_links(&self.root),
        }
    }

    /// The full name of a file in this location's store, for messages.
    pub fn show(&self, path: &StorePath) -> String {
        match &self.bucket {
            Some(bucket) => format!("s3://{bucket}/{path}"),
            None => format!("/{path}"),
        }
    }
}

fn split_scheme(written: &str) -> Result<(Option<String>, PathBuf)> {
    if written.is_empty() {
        return plan_err!("the path is empty");
    }
    let url = written
        .split_once("://")
        .filter(|(scheme, _)| scheme.chars().all(|c| c.is_ascii_alphanumeric() || c == '+'));
    let local = match url.map(|(scheme, rest)| (scheme.to_ascii_lowercase(), rest)) {
        None => match (written.strip_prefix("~/"), std::env::home_dir()) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => PathBuf::from(written),
        },
        Some((scheme, rest)) if scheme == "file" => PathBuf::from(unescape(rest)),
        Some((scheme, rest)) if scheme == "s3" || scheme == "s3a" => {
            let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
            let fits = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
            if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric()) || !bucket.chars().all(fits)
            {
                // The URL is not repeated: people put keys in front of the bucket.
                return plan_err!(
                    "an S3 URL must have the form s3://bucket/path; keys come from the environment"
                );
            }
            let key = StorePath::parse(key)
                .map_err(|error| plan_datafusion_err!("'{written}' is not a valid URL: {error}"))?;
            return Ok((Some(bucket.to_owned()), Path::new("/").join(key.as_ref())));
        }
        Some((scheme, _)) => return Err(crate::stores::unknown_scheme(&scheme)),
    };
    let absolute = std::path::absolute(local)
        .map_err(|error| plan_datafusion_err!("cannot use the path '{written}': {error}"))?;
    Ok((None, absolute))
}

/// Resolves `..` and symbolic links in an absolute path.
///
/// Unlike `canonicalize` it never fails: what is missing counts as a plain folder. So the result
/// can be judged before anything is known, or told, about whether the path exists. A loop of links
/// gives the empty path, which lies under no folder and names no file.
pub(crate) fn follow_links(path: &Path) -> PathBuf {
    fn follow(real: &mut PathBuf, path: &Path, links_left: &mut usize) -> Option<()> {
        for part in path.components() {
            match part {
                Component::CurDir => {}
                Component::ParentDir => drop(real.pop()),
                Component::Prefix(_) | Component::RootDir => real.push(part),
                Component::Normal(name) => {
                    real.push(name);
                    if let Ok(target) = real.read_link() {
                        *links_left = links_left.checked_sub(1)?;
                        real.pop();
                        follow(real, &target, links_left)?;
                    }
                }
            }
        }
        Some(())
    }
    let mut real = PathBuf::new();
    let mut links_left = MAX_LINKS;
    follow(&mut real, path, &mut links_left).map_or_else(PathBuf::new, |()| real)
}

/// An absolute path as the object stores spell it.
pub(crate) fn store_path(path: &Path) -> Result<StorePath> {
    let text = path
        .to_str()
        .ok_or_else(|| plan_datafusion_err!("the path {path:?} is not valid UTF-8"))?;
    StorePath::parse(text).map_err(|_| plan_datafusion_err!("the path {path:?} cannot be used"))
}

/// A pattern that is matched one name at a time, so that a walk skips folders that cannot match.
/// A folder that matches brings everything below it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Glob(Vec<Step>);

#[derive(Clone, Debug)]
struct Step {
    text: String,
    /// `None` where the text is no valid pattern, and so stands for itself.
    matcher: Option<GlobMatcher>,
}

impl Step {
    fn parse(text: &str) -> Self {
        let glob = GlobBuilder::new(text).backslash_escape(false).build();
        Self { text: text.to_owned(), matcher: glob.ok().map(|glob| glob.compile_matcher()) }
    }

    fn is_any_depth(&self) -> bool {
        self.text == "**"
    }

    fn matches(&self, name: &str) -> bool {
        self.text == name || self.matcher.as_ref().is_some_and(|m| m.is_match(name))
    }
}

impl PartialEq for Step {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

/// The steps of a glob that the next name may match, in rising order. Empty when none can.
pub(crate) type Progress = Vec<usize>;

impl Glob {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn start(&self) -> Progress {
        self.settle(vec![0])
    }

    pub fn is_matched(&self, progress: &Progress) -> bool {
        progress.last() == Some(&self.0.len())
    }

    /// Goes down to `name`. As in a shell, a hidden name matches only a step that starts like it.
    pub fn advance(&self, progress: &Progress, name: &str, hidden: bool) -> Progress {
        let next = progress.iter().filter_map(|&at| match self.0.get(at) {
            Some(step) if !step.is_any_depth() => {
                let asked_for = !hidden || step.text.chars().next() == name.chars().next();
                (asked_for && step.matches(name)).then_some(at + 1)
            }
            _ => (!hidden).then_some(at),
        });
        self.settle(next.collect())
    }

    /// Adds the steps reached by letting `**` match nothing.
    fn settle(&self, progress: Progress) -> Progress {
        let mut settled = Progress::new();
        for mut at in progress {
            if settled.last().is_some_and(|&last| last >= at) {
                continue;
            }
            settled.push(at);
            while self.0.get(at).is_some_and(Step::is_any_depth) {
                at += 1;
                settled.push(at);
            }
        }
        settled
    }

    pub fn matches(&self, relative: &Path) -> bool {
        let end = relative.iter().fold(self.start(), |progress, name| {
            self.advance(&progress, &name.to_string_lossy(), false)
        });
        self.is_matched(&end)
    }
}
