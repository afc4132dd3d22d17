//! Keeping a pause from upsetting the job's periodic timer.
//!
//! Python runs a signal handler when it next can, and lets the next signal interrupt it. A handler
//! that a pause has made late has only the rest of a period, and after a fork it is slow too. So it
//! may start again inside itself, where it finds PyTorch in the middle of a call.

use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

/// The most that a pause is lengthened. A handler that has this long is not hurried.
const LONGEST_WAIT: Duration = Duration::from_millis(10);

/// The state of the timer that `setitimer` sets for real time.
#[derive(Clone, Copy)]
struct Timer {
    /// Zero if it does not repeat.
    period: Duration,
    until_tick: Duration,
}

impl Timer {
    fn now() -> Option<Self> {
        let mut timer = MaybeUninit::<libc::itimerval>::uninit();
        // SAFETY: `timer` is read only if the call has filled it.
        let timer = unsafe {
            (libc::getitimer(libc::ITIMER_REAL, timer.as_mut_ptr()) == 0)
                .then(|| timer.assume_init())
        }?;
        let duration = |time: libc::timeval| {
            Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
        };
        Some(Self { period: duration(timer.it_interval), until_tick: duration(timer.it_value) })
    }

    /// How much longer a pause that has lasted for `paused` should go on.
    fn wait_after(self, paused: Duration) -> Option<Duration> {
        let has_ticked = self.period.checked_sub(self.until_tick)? < paused;
        Some(self.until_tick).filter(|wait| has_ticked && *wait <= LONGEST_WAIT)
    }
}

/// Runs `pause`. If the job's timer ticked meanwhile and is about to again, this returns at that
/// tick, so that the handler has a whole period.
pub fn ending_on_tick(pause: impl FnOnce()) {
    let begun = Instant::now();
    pause();
    if let Some(wait) = Timer::now().and_then(|timer| timer.wait_after(begun.elapsed())) {
        std::thread::sleep(wait);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait_ms(period: u64, until_tick: u64, paused: u64) -> u128 {
        let [period, until_tick, paused] = [period, until_tick, paused].map(Duration::from_millis);
        Timer { period, until_tick }.wait_after(paused).unwrap_or_default().as_millis()
    }

    #[test]
    fn the_timer_is_read_as_it_was_set() {
        let read_after_setting = |period: (i64, i64), first| {
            let it_interval = libc::timeval { tv_sec: period.0, tv_usec: period.1 };
            let it_value = libc::timeval { tv_sec: first, tv_usec: 0 };
            let timer = libc::itimerval { it_interval, it_value };
            // SAFETY: the call reads `timer`, and is asked for no old value.
            unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut()) };
            Timer::now().unwrap()
        };
        let (armed, stopped) = (read_after_setting((2, 500), 9000), read_after_setting((0, 0), 0));
        assert_eq!(armed.period, Duration::from_micros(2_000_500));
        assert!((8000..=9000).contains(&armed.until_tick.as_secs()));
        assert_eq!((stopped.period, stopped.until_tick), (Duration::ZERO, Duration::ZERO));
    }

    #[test]
    fn a_pause_that_made_a_handler_late_ends_on_the_next_tick() {
        assert_eq!(wait_ms(5, 2, 20), 2);
        assert_eq!(wait_ms(30, 4, 27), 4);
    }

    #[test]
    fn no_other_pause_is_lengthened() {
        assert_eq!(wait_ms(0, 0, 20), 0, "there is no timer");
        assert_eq!(wait_ms(0, 3, 20), 0, "the timer does not repeat");
        assert_eq!(wait_ms(5, 2, 1), 0, "the handler has run");
        assert_eq!(wait_ms(1000, 990, 20), 0, "the handler has time enough");
    }
}
