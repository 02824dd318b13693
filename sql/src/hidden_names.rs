//! Names for result columns that would clash under their own.
//!
//! SQL allows two result columns of one name, and DataFusion does not. So the binder hides one behind
//! a unique alias, and `rewrite` gives the finished plan's columns their names back.

/// No identifier in a statement can hold this.
const MARK: char = '\0';

/// An empty `name` stands for the one that DataFusion would give the expression.
pub(crate) fn hide(name: &str, number: usize) -> String {
    format!("{name}{MARK}{number}")
}

/// What was given to [`hide`], if `name` came from there.
pub(crate) fn revealed(name: &str) -> Option<&str> {
    name.rsplit_once(MARK).map(|(own, _)| own)
}
