//! Paths and names from earlier releases, kept so that programs written against them still compile.
//!
//! Each module here is re-exported whole by the module of the same name, and is hidden from the
//! documentation. Unit tests are built without this file, so the crate itself cannot rely on it.
#![allow(missing_docs)]

use crate::diagnose::Failure;
use crate::pool::{Pool, PoolId, Refusal, Upstream};
use crate::report::{Report, Sources};
use crate::track::{Position, SiteId, Tracker};

pub mod root {
    pub use crate::{load as reading, render::html as page, render::text as views};
}

pub mod pool {
    pub use crate::pool::{JobEvent as Deed, Upstream as Supplier};
}

pub mod track {
    pub use crate::track::HighWaterMarks as Climb;
}

pub mod diagnose {
    use super::*;

    pub fn failure(pool: &mut Pool, tracker: &Tracker, refusal: &Refusal, site: SiteId) -> Failure {
        let card = crate::device::card_at(refusal, pool);
        Failure::new(pool, card, tracker, refusal, site, false)
    }
}

pub mod trace {
    pub use crate::driver::Counted;
    pub use crate::replay::{Fit, ROOMY, Run, replay, report, smallest_card};
}

pub mod device {
    pub mod scope {
        pub use crate::guard::{GuardHooks as Witness, SiteKey as Spot, *};
    }
}

pub mod report {
    pub use crate::render::text::{render, render_alert};
    pub use crate::report::ReportDir as Home;
}

pub mod snapshot {
    pub use crate::track::roles::role;
}

impl Pool {
    #[doc(hidden)]
    pub fn retain_supplied_pool(&mut self, id: PoolId, upstream: Box<dyn Upstream>) {
        self.retain_upstream_pool(id, upstream)
    }
}

impl Position {
    #[doc(hidden)]
    pub fn lane(&self) -> u32 {
        self.entry_point()
    }
}

impl Sources {
    #[doc(hidden)]
    pub fn illustrate(&mut self, report: &mut Report) {
        self.add_excerpts(report)
    }
}

impl crate::render::text::View {
    #[doc(hidden)]
    pub fn story(&self) -> String {
        self.signature()
    }
}
