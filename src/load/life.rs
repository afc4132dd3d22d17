//! Whether the process behind a report is still there. Only a normal exit clears `running`.

use super::Digest;
use serde::Serialize;
use std::fs;

/// A job that allocates rewrites its report within this many seconds.
pub const USUAL_SILENCE: f64 = 20.0;
/// Allows for a slow disk and for clocks that disagree.
const LONG_SILENCE: f64 = 90.0;
/// Linux's `USER_HZ`.
const TICKS_A_SECOND: f64 = 100.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Life {
    Ended,
    Running,
    /// Its process is gone from this host.
    Killed,
    /// On another host, it has stopped writing. It was killed, or allocates nothing.
    Silent,
}

impl Life {
    /// `host` is the name of this one, if the process may be looked for on it.
    pub(super) fn of(digest: &Digest, host: Option<&str>, now: f64) -> Self {
        if !digest.running {
            return Self::Ended;
        }
        // A /proc that hides other users' processes hides the first one too.
        if host == Some(&digest.host) && fs::metadata("/proc/1/stat").is_ok() {
            // A process that started after the report was written has only inherited the number.
            let latest = digest.written.map_or(f64::INFINITY, |written| written + LONG_SILENCE);
            let is_there = started(digest.pid).is_some_and(|started| started <= latest);
            return if is_there { Self::Running } else { Self::Killed };
        }
        let is_recent = digest.written.is_some_and(|written| now - written < LONG_SILENCE);
        if is_recent { Self::Running } else { Self::Silent }
    }

    pub fn word(self) -> Option<&'static str> {
        match self {
            Self::Ended => None,
            Self::Running => Some("running"),
            Self::Killed => Some("killed"),
            Self::Silent => Some("killed or idle"),
        }
    }
}

/// In seconds since 1970, or 0 if the system does not say. `None` for a dead process.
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
