//! Paths and names from earlier releases, kept so that programs written against them still compile.
//!
//! Each module here is re-exported whole by the module of the same name, and is hidden from the
//! documentation. Unit tests are built without this file, so the crate itself cannot rely on it.

pub mod root {
    #[doc(hidden)]
    pub use crate::{load as reading, render::html as page, render::text as views};
}

pub mod trace {
    #[doc(hidden)]
    pub use crate::{
        driver::Counted,
        replay::{Fit, ROOMY, Run, replay, report, smallest_card},
    };
}

pub mod device {
    #[doc(hidden)]
    pub use crate::guard as scope;
}

pub mod report {
    #[doc(hidden)]
    pub use crate::render::text::{render, render_alert};
}
