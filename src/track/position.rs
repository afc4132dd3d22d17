//! Where a job is in its own code, whatever the framework is doing below.
//!
//! A position is a stack cut off where a model, a backward pass, an optimizer or a data loader
//! takes over. Positions are ordered as the program runs, so a job that reaches an earlier one has
//! gone round a loop.

use super::{Frame, Role};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Work {
    Plain,
    Loader,
    Model,
    Backward,
    Optimizer,
    Parameters,
}

impl Work {
    /// The work under these frames (outermost first), and how many of them lie above it.
    pub(super) fn of(roles: &[Role]) -> (Self, usize) {
        let mut optimizer = None;
        for (depth, role) in roles.iter().enumerate() {
            match role {
                Role::Plain => {}
                Role::Optimizer => optimizer = optimizer.or(Some(depth)),
                Role::Closure => optimizer = None,
                Role::Model => return (Self::Model, depth),
                Role::Backward => return (Self::Backward, depth),
                Role::Loader => return (Self::Loader, depth),
                Role::Parameters => return (Self::Parameters, depth),
            }
        }
        optimizer.map_or((Self::Plain, roles.len()), |depth| (Self::Optimizer, depth))
    }
}

/// Functions are numbered as first seen, which orders those called from the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Point {
    pub function: u32,
    pub offset: u32,
}

/// Ends a cut stack, so that an optimizer's own work comes after the closure that it calls.
const CUT: Point = Point { function: u32::MAX, offset: u32::MAX };

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct PositionData {
    points: Box<[Point]>,
    work: Work,
    entry_point: u32,
    in_user_code: bool,
}

/// Interned, so that the usual comparison is of two pointers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position(Arc<PositionData>);

impl Position {
    /// `None` without frames, and while parameters are built, since those loops are never steps.
    pub(super) fn of(frames: &[Frame], mut points: Vec<Point>) -> Option<Self> {
        let roles: Vec<Role> = frames.iter().map(|frame| frame.function.role).collect();
        let (work, depth) = Work::of(&roles);
        let outermost_own = frames.iter().position(|frame| !frame.function.library);
        let entry_point = points.get(outermost_own.unwrap_or(0))?.function;
        points.truncate(depth);
        points.push(CUT);
        (work != Work::Parameters).then(|| {
            Self(Arc::new(PositionData {
                points: points.into(),
                work,
                entry_point,
                in_user_code: frames[..depth].last().is_some_and(|frame| !frame.function.library),
            }))
        })
    }

    #[inline]
    pub fn work(&self) -> Work {
        self.0.work
    }

    /// The user's outermost function. Each has loops of its own, as a helper thread does.
    #[inline]
    pub fn entry_point(&self) -> u32 {
        self.0.entry_point
    }

    pub fn in_user_code(&self) -> bool {
        self.0.in_user_code
    }
}
