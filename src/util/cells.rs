//! The cells of notebooks: which number each had when it last ran, and its source.
//!
//! A Jupyter kernel names a cell's code by a hash of its text and writes no file. That name stays the
//! frame's `file`, so a cell that is run again is the same site. Its number changes with each run, and
//! is looked up here whenever a frame is named.
//!
//! One table serves the process. The kernel fills it with its own cells, and reading a report adds the
//! numbers that the report gives.

use rustc_hash::{FxBuildHasher, FxHashMap};
use std::sync::{Arc, RwLock, TryLockResult};
use std::time::Duration;

/// Cells beyond these limits are not kept, or are kept without their source.
const MAX_CELLS: usize = 1 << 16;
const MAX_NAME: usize = 1024;
const MAX_SOURCE_BYTES: usize = 32 << 20;
/// How often the table's lock is tried, a millisecond apart.
const TRIES: u32 = 50;

#[derive(Default)]
struct Cell {
    number: Option<u32>,
    source: Option<Arc<str>>,
    /// Whether it ran in this process, which then knows better than any report.
    is_own: bool,
}

struct Table {
    cells: FxHashMap<String, Cell>,
    source_bytes: usize,
}

static TABLE: RwLock<Table> =
    RwLock::new(Table { cells: FxHashMap::with_hasher(FxBuildHasher), source_bytes: 0 });

/// Takes the lock, or gives up. A fork can inherit it from a thread that no longer exists, and a name
/// is not worth a hang.
fn locked<G>(attempt: impl Fn() -> TryLockResult<G>) -> Option<G> {
    let pause = |_: &_| std::thread::sleep(Duration::from_millis(1));
    (0..TRIES).find_map(|_| attempt().inspect_err(pause).ok())
}

fn look_up<T>(file: &str, read: impl FnOnce(&Cell) -> Option<T>) -> Option<T> {
    (file.len() <= MAX_NAME).then_some(())?;
    read(locked(|| TABLE.try_read())?.cells.get(file)?)
}

/// Gives `change` the cell, which is added if there is room, and the total size of the sources.
fn update(file: &str, change: impl FnOnce(&mut Cell, &mut usize)) {
    let Some(mut table) = locked(|| TABLE.try_write()) else { return };
    let Table { cells, source_bytes } = &mut *table;
    if file.len() <= MAX_NAME && (cells.len() < MAX_CELLS || cells.contains_key(file)) {
        change(cells.entry(file.into()).or_default(), source_bytes);
    }
}

/// Notes that this process has compiled `source` under the name `file`, as the cell `number`.
///
/// A kernel can be set to give all its cells one name. Nothing is then known of that name.
pub fn note_run(file: &str, number: Option<u32>, source: &str) {
    update(file, |cell, total| {
        if !std::mem::replace(&mut cell.is_own, true) {
            cell.number = number;
            if *total + source.len() <= MAX_SOURCE_BYTES {
                *total += source.len();
                cell.source = Some(source.into());
            }
        } else if cell.source.as_deref() == Some(source) {
            cell.number = number.or(cell.number);
        } else {
            (cell.number, cell.source) = (None, None);
        }
    });
}

/// Notes the number that a stored report gives to a cell.
pub(crate) fn note_stored(file: &str, number: u32) {
    if look_up(file, |cell| Some(cell.is_own || cell.number == Some(number))) != Some(true) {
        update(file, |cell, _| cell.number = Some(number));
    }
}

/// The number of the cell whose code has the name `file`, if it has been noted.
pub(crate) fn number(file: &str) -> Option<u32> {
    look_up(file, |cell| cell.number)
}

/// The text of a cell that ran in this process.
pub(crate) fn source(file: &str) -> Option<Arc<str>> {
    look_up(file, |cell| cell.source.clone())
}
