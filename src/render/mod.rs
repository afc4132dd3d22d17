//! Showing reports to people: as terminal text, or as one HTML page. `prometheus` shows a
//! running job's metrics to a dashboard.
//!
//! `facts` works out what there is to say, and `text` and `html` only arrange it.
#![forbid(unsafe_code)]

mod facts;
pub mod html;
pub mod prometheus;
pub mod text;
