//! Showing reports to people: as terminal text, or as one HTML page.
#![forbid(unsafe_code)]

pub mod html;
pub mod text;
