//! Showing reports to people: as terminal text, or as one HTML page.
//!
//! `facts` works out what there is to say, and `text` and `html` only arrange it.
#![forbid(unsafe_code)]

mod facts;
pub mod html;
pub mod text;
