//! What a diagnosis needs beyond the events. A note says how many events lie between it and the
//! one before, and then has a letter and three numbers, so a reader can pass over any letter.

use super::records::{put_number, take_number};
use crate::track::Models;

/// What a file says about the card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Room {
    pub total: u64,
    pub outside: u64,
    pub limit: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// Who makes the next request.
    Caller {
        call: u64,
        models: Models,
    },
    /// The next block was live before the recording began.
    Inherited {
        call: u64,
    },
    /// Milliseconds since the previous such note, or for the first since 1970.
    Elapsed(u64),
    Room(Room),
    /// The card's free bytes at the next request, which is refused.
    Free(u64),
    /// The streams that shared this freed block are done with it.
    Reusable {
        age: u64,
    },
    /// A segment went back to the driver.
    Released {
        size: u64,
        stream: u64,
    },
    Holder(u64),
    Step,
    Epoch,
    /// 0 is none.
    Phase(u64),
    EpochCounter {
        changed: bool,
    },
    LoaderPass(u64),
    Unknown,
}

impl Note {
    pub fn encode(self, events_before: u64, to: &mut Vec<u8>) {
        let (letter, numbers) = match self {
            Self::Caller { call, models } => (b'c', [call, models.outermost, models.innermost]),
            Self::Inherited { call } => (b'i', [call, 0, 0]),
            Self::Elapsed(milliseconds) => (b't', [milliseconds, 0, 0]),
            Self::Room(room) => {
                (b'k', [room.total, room.outside, room.limit.map_or(0, |it| it + 1)])
            }
            Self::Free(bytes) => (b'v', [bytes, 0, 0]),
            Self::Reusable { age } => (b'u', [age, 0, 0]),
            Self::Released { size, stream } => (b'g', [size, stream, 0]),
            Self::Holder(number) => (b'h', [number, 0, 0]),
            Self::Step => (b'S', [0; 3]),
            Self::Epoch => (b'E', [0; 3]),
            Self::Phase(number) => (b'P', [number, 0, 0]),
            Self::EpochCounter { changed } => (b'C', [changed.into(), 0, 0]),
            Self::LoaderPass(place) => (b'L', [place, 0, 0]),
            Self::Unknown => (b'?', [0; 3]),
        };
        put_number(events_before, to);
        to.push(letter);
        numbers.into_iter().for_each(|number| put_number(number, to));
    }

    /// Takes a note, with the events before it, off the front of `bytes`.
    pub fn decode(bytes: &mut &[u8]) -> Option<(u64, Self)> {
        let (events_before, &letter) = (take_number(bytes)?, bytes.split_off_first()?);
        let (first, second, third) =
            (take_number(bytes)?, take_number(bytes)?, take_number(bytes)?);
        let note = match letter {
            b'c' => {
                Self::Caller { call: first, models: Models { outermost: second, innermost: third } }
            }
            b'i' => Self::Inherited { call: first },
            b't' => Self::Elapsed(first),
            b'k' => Self::Room(Room { total: first, outside: second, limit: third.checked_sub(1) }),
            b'v' => Self::Free(first),
            b'u' => Self::Reusable { age: first },
            b'g' => Self::Released { size: first, stream: second },
            b'h' => Self::Holder(first),
            b'S' => Self::Step,
            b'E' => Self::Epoch,
            b'P' => Self::Phase(first),
            b'C' => Self::EpochCounter { changed: first != 0 },
            b'L' => Self::LoaderPass(first),
            _ => Self::Unknown,
        };
        Some((events_before, note))
    }
}
