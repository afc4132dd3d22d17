//! A caching allocator for GPU memory that explains where the memory went.
//!
//! This job keeps one block in each step. It runs on a model of a card, so it needs no GPU.
//!
//! ```
//! use std::sync::Arc;
//! use vramscope::device::{Device, DeviceName};
//! use vramscope::diagnose::Verdict;
//! use vramscope::driver::model::ModelDriver;
//! use vramscope::pool::{Policy, Pool, TieBreak};
//! use vramscope::report::{DeviceReport, Process, Report};
//! use vramscope::track::{Caller, Context, Frame, Function, Models, Role, Signal};
//! use vramscope::units::{GIB, MIB};
//!
//! /// A stack of one frame, at this line of `train`.
//! struct AtLine(u32);
//!
//! impl Caller for AtLine {
//!     fn fingerprint(&self) -> u64 {
//!         self.0.into()
//!     }
//!     fn frames(&self) -> Vec<Frame> {
//!         let (file, name) = ("job.py".into(), "train".into());
//!         let function = Arc::new(Function { file, name, role: Role::Plain, library: false });
//!         vec![Frame { function, line: self.0, offset: self.0 }]
//!     }
//!     fn models(&self) -> Models {
//!         Models::default()
//!     }
//!     fn context(&self) -> Context {
//!         Context::default()
//!     }
//! }
//!
//! let driver = Box::new(ModelDriver::new(8 * GIB));
//! let pool = Pool::new(0, driver, Policy::default(), TieBreak::OldestSegment);
//! let mut device = Device::new(DeviceName::Cuda(0), pool);
//! for _ in 0..30 {
//!     let batch = device.allocate(64 * MIB, 0, &AtLine(10))?;
//!     let _never_freed = device.allocate(MIB, 0, &AtLine(11))?;
//!     device.free(batch.address)?;
//!     device.signal(&Signal::Step);
//! }
//!
//! let report = Report::new(Process::default(), Vec::new(), vec![DeviceReport::new(&mut device)]);
//! assert_eq!(report.verdict, Verdict::Leak);
//! assert_eq!(report.findings[0].finding.stack.at(), " at job.py:11 in train");
//! println!("{}", vramscope::render::text::render(&report, ""));
//! # Ok::<(), vramscope::device::DeviceError>(())
//! ```
//!
//! `docs/internals/architecture.md` describes the layers, and `glossary.md` beside it the words.
#![deny(missing_docs, unsafe_code)]

// The layers, lowest first. Each imports only those above it in this list.
pub mod units;
mod thresholds;
pub mod util;
pub mod driver;
pub mod pool;
pub mod settings;
pub mod track;
pub mod diagnose;
pub mod rescue;
pub mod trace;
pub mod device;
pub mod report;
pub mod guard;
pub mod replay;
pub mod snapshot;
pub mod load;
pub mod render;
#[cfg(not(test))]
mod compat;

#[cfg(not(test))]
#[doc(hidden)]
pub use compat::root::*;
