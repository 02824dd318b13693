//! A client for one S3 bucket, which is `object_store`'s with flightx's own credentials and transport.
//!
//! `settings` finds the region and the endpoint, and `keys` the credentials, both as AWS's own tools do.
//! `transport` sees every request: it follows a bucket to its region, notices stale keys, and times out on
//! silence. `odd_keys` gives names to the objects that `object_store` cannot spell.

mod keys;
mod odd_keys;
mod settings;
mod transport;

pub(crate) use self::odd_keys::real_key;
pub(crate) use self::settings::{builder, environment};
