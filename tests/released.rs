//! Every path and method that has been released and has since moved. Using one here is the test
//! that a program written against an earlier release still compiles.

#[allow(dead_code)]
#[path = "common/job.rs"]
mod job;

#[allow(unused_imports)]
mod paths {
    use vramscope::device::scope::{Claim, Claims, Group, Spot, Wanted, Witness, report};
    use vramscope::page::{MAX_SIZE, render};
    use vramscope::pool::{Deed, Deed::EndStep, Supplier};
    use vramscope::reading::{
        Choice, Digest, Fault, Format, Found, Life, Loaded, MAX_BYTES, MAX_DEPTH, Member, Progress,
        ReadError, Run, RunReader, USUAL_SILENCE, format, locate, read, read_report,
    };
    use vramscope::report::{Home, render as _, render_alert};
    use vramscope::snapshot::role;
    use vramscope::trace::{Counted, Fit, ROOMY, Run as _, replay, report as _, smallest_card};
    use vramscope::track::Climb;
    use vramscope::views::{
        Change, ChangeKind, Diff, Group as _, Ranks, Reason, Sheet, Style, View, WIDTH, brief,
        portable_json, printable,
    };
}

use job::{Job, line};
use vramscope::device::DeviceError;
use vramscope::diagnose::{self, Verdict};
use vramscope::track::{Role, SiteId, Tracker, Trend};
use vramscope::units::GIB;

#[test]
fn renamed_methods_and_fields_remain() {
    let _ = (
        vramscope::pool::Pool::retain_supplied_pool,
        vramscope::report::Sources::illustrate,
        vramscope::views::View::story,
        vramscope::track::Position::lane,
    );
    let mut trend = Trend::default();
    trend.swing = 7;
    assert_eq!(trend.max_drawdown(), 7);
    assert_eq!([Role::Plain, Role::Model, Role::Parameters].map(|role| role as u8), [0, 1, 6]);
}

#[test]
fn a_refusal_is_diagnosed_through_the_old_function() {
    let mut job = Job::new(GIB);
    job.card.occupy(GIB / 2);
    let Err(DeviceError::OutOfMemory { refusal, .. }) = job.device.allocate(GIB, 0, &line(1))
    else {
        panic!("the request fitted");
    };
    let failure = diagnose::failure(&mut job.device.pool, &Tracker::default(), &refusal, SiteId(0));
    assert_eq!((failure.verdict, failure.shortfall), (Verdict::Outside, GIB / 2));
}
