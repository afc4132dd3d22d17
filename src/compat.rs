//! Paths and names from earlier releases, kept so that programs written against them still compile.
//!
//! Each module here is re-exported whole by the module of the same name, and is hidden from the
//! documentation. Unit tests are built without this file, so the crate itself cannot rely on it.

#![allow(missing_docs)]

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
    use crate::diagnose::Failure;
    use crate::pool::{Pool, Refusal};
    use crate::track::{SiteId, Tracker};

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

/// Defines a hidden method that calls its successor.
macro_rules! renamed {
    ($type:ty, $old:ident($self:ident: $receiver:ty $(, $name:ident: $of:ty)*) -> $result:ty, $new:ident) => {
        impl $type {
            #[doc(hidden)]
            pub fn $old($self: $receiver $(, $name: $of)*) -> $result {
                $self.$new($($name),*)
            }
        }
    };
}

use crate::pool::{Pool, PoolId, Upstream};
use crate::{render::text::View, report::Report, report::Sources, track::Position};

renamed!(Pool, retain_supplied_pool(self: &mut Self, id: PoolId, from: Box<dyn Upstream>) -> (), retain_upstream_pool);
renamed!(Position, lane(self: &Self) -> u32, entry_point);
renamed!(Sources, illustrate(self: &mut Self, report: &mut Report) -> (), add_excerpts);
renamed!(View, story(self: &Self) -> String, signature);
