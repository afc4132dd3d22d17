//! Whether the process behind a report is still there.
//!
//! Only a normal exit clears a report's `running`. A process that has not cleared it is looked for
//! in `/proc` if it ran on this host, and is otherwise judged by the age of its report.

use super::Digest;
use serde::Serialize;
use std::fs;

/// A job that allocates rewrites its report within this many seconds.
pub const USUAL_SILENCE: f64 = 20.0;
/// After this many seconds without a report, a process on another host is no longer taken to be
/// running. It allows for a slow disk and for clocks that disagree.
const LONG_SILENCE: f64 = 90.0;
/// Linux's `USER_HZ`, the unit of the start times in `/proc`.
const TICKS_A_SECOND: f64 = 100.0;

/// The state of the process that wrote a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Life {
    /// It exited normally, or the report was made from a trace or a snapshot.
    Ended,
    /// It is still there on this host, or has written recently on another.
    Running,
    /// It is gone from this host, and did not exit normally.
    Killed,
    /// On another host, it has stopped writing. It was killed, or allocates nothing.
    Silent,
}

impl Life {
    /// Judges the process at `now`, in seconds since 1970. `host` is this host's name, if processes
    /// may be looked for on it.
    pub(super) fn of(digest: &Digest, host: Option<&str>, now: f64) -> Self {
        if !digest.running {
            return Self::Ended;
        }
        // A /proc that hides other users' processes hides process 1 too, and is then no guide.
        if host == Some(&digest.host) && fs::metadata("/proc/1/stat").is_ok() {
            // A process that started after the report was written has only inherited the number.
            let latest = digest.written.map_or(f64::INFINITY, |written| written + LONG_SILENCE);
            let is_there = started(digest.pid).is_some_and(|started| started <= latest);
            return if is_there { Self::Running } else { Self::Killed };
        }
        let is_recent = digest.written.is_some_and(|written| now - written < LONG_SILENCE);
        if is_recent { Self::Running } else { Self::Silent }
    }

    /// The word that a headline adds for this state. A process that ended normally needs none.
    pub fn word(self) -> Option<&'static str> {
        match self {
            Self::Ended => None,
            Self::Running => Some("running"),
            Self::Killed => Some("killed"),
            Self::Silent => Some("killed or idle"),
        }
    }
}

/// When a process started, in seconds since 1970, or 0 if the system does not say. `None` if it is
/// gone or a zombie.
fn started(pid: u32) -> Option<f64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.next().filter(|&state| state != "Z" && state != "X")?;
    let mut time = || {
        let ticks: f64 = fields.nth(18)?.parse().ok()?;
        let uptime = fs::read_to_string("/proc/uptime").ok()?;
        let uptime: f64 = uptime.split_whitespace().next()?.parse().ok()?;
        Some(crate::units::now() - uptime + ticks / TICKS_A_SECOND)
    };
    Some(time().unwrap_or(0.0))
}
