//! The allocator, and giving its free memory back to the system.
//!
//! It is mimalloc. A thread watches the process's CPU time, and has it collect once the process is idle.

use std::thread;
use std::time::Duration;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PERIOD: Duration = Duration::from_secs(1);
/// Heartbeats and the web UI take less CPU time than this in a period.
const QUIET_MS: u64 = 50;

/// mimalloc returns memory only in the course of later work, so a node that is idle, or waits for
/// a client, would stay at its peak. A busy node keeps it, since it would only fault it in again.
pub(crate) fn trim_when_quiet() {
    let Ok(pid) = sysinfo::get_current_pid() else { return };
    let trim = move || {
        let Ok(mut system) = System::new() else { return };
        let mut before_ms = 0;
        loop {
            thread::sleep(PERIOD);
            let wanted = ProcessRefreshKind::nothing().with_cpu().without_tasks();
            system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, wanted);
            let now_ms = system.process(pid).map_or(0, |process| process.accumulated_cpu_time());
            if now_ms.saturating_sub(before_ms) < QUIET_MS {
                return_free_memory();
            }
            before_ms = now_ms;
        }
    };
    if let Err(error) = thread::Builder::new().name("flightx-trim".to_owned()).spawn(trim) {
        tracing::warn!("free memory will not be returned to the system: {error}");
    }
}

/// Also parts of huge pages, which mimalloc leaves whole for the sake of speed.
fn return_free_memory() {
    const SMALLEST_KIB: std::ffi::c_long = 64;
    let option = mimalloc::sys::mi_option_arena_purge_min_size;
    let usual = mimalloc::option_get(option);
    mimalloc::option_set(option, SMALLEST_KIB);
    mimalloc::collect(true);
    mimalloc::option_set(option, usual);
}
