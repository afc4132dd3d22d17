//! Events as the file holds them: a letter, then its numbers in LEB128.
//!
//! A block is named by its *age*, the number of allocations since its own. So a step that repeats
//! gives the same bytes, wherever its blocks lie, and compresses to almost nothing.

/// A request for memory, as the file holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// The size in bytes.
    pub size: u64,
    /// The stream's number in the file. 0 is the default stream.
    pub stream: u64,
    /// The private pool's number in the file. 0 is the shared cache.
    pub pool: u64,
}

/// One event of an `EVTS` chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileEvent {
    /// A request that was granted.
    Allocate(Request),
    /// A request that ran out of memory.
    Refuse(Request),
    /// The block of this age was freed.
    Free { age: u64 },
    /// The block of this age was passed to `record_stream`.
    Share { age: u64, stream: u64 },
    /// The job asked for the cache to be released.
    EmptyCache,
    /// The private pool with this number lost its last user.
    DropPool(u64),
    /// A step of the job ended.
    EndStep,
}

impl FileEvent {
    /// Appends the event's letter and numbers to `to`.
    pub fn encode(self, to: &mut Vec<u8>) {
        let (letter, numbers): (u8, &[u64]) = match self {
            Self::Allocate(Request { size, stream, pool }) => (b'a', &[size, stream, pool]),
            Self::Refuse(Request { size, stream, pool }) => (b'o', &[size, stream, pool]),
            Self::Free { age } => (b'f', &[age]),
            Self::Share { age, stream } => (b'r', &[age, stream]),
            Self::EmptyCache => (b'e', &[]),
            Self::DropPool(pool) => (b'd', &[pool]),
            Self::EndStep => (b's', &[]),
        };
        to.push(letter);
        numbers.iter().for_each(|&number| put_number(number, to));
    }

    /// Takes an event off the front of `bytes`. `None` if they do not start with one.
    pub fn decode(bytes: &mut &[u8]) -> Option<Self> {
        let number = take_number;
        let request = |bytes: &mut &[u8]| {
            Some(Request { size: number(bytes)?, stream: number(bytes)?, pool: number(bytes)? })
        };
        Some(match bytes.split_off_first()? {
            b'a' => Self::Allocate(request(bytes)?),
            b'o' => Self::Refuse(request(bytes)?),
            b'f' => Self::Free { age: number(bytes)? },
            b'r' => Self::Share { age: number(bytes)?, stream: number(bytes)? },
            b'e' => Self::EmptyCache,
            b'd' => Self::DropPool(number(bytes)?),
            b's' => Self::EndStep,
            _ => return None,
        })
    }
}

/// Appends `number` in unsigned LEB128: seven bits a byte, lowest first.
pub fn put_number(mut number: u64, to: &mut Vec<u8>) {
    while number >= 0x80 {
        to.push(number as u8 | 0x80);
        number >>= 7;
    }
    to.push(number as u8);
}

/// Takes an unsigned LEB128 number off the front of `bytes`. `None` if it is cut off or does not
/// fit in 64 bits.
pub fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = bytes.split_off_first()?;
        value |= u128::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return value.try_into().ok();
        }
    }
    None
}
