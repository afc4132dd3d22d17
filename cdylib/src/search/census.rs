//! Asking Python, in a copy, what each live block of a device is.

use pyo3::prelude::*;
use pyo3::types::PyString;
use std::sync::OnceLock;
use vramscope::device::{Device, Occasion};

/// The Python function that takes stock. It returns an inventory as JSON.
static TAKE_STOCK: OnceLock<Py<PyAny>> = OnceLock::new();

/// An inventory as it crosses from the copy: its device, its occasion and its JSON.
pub type Stocktaking = (i32, Occasion, String);

/// Sets the function that a copy calls with the blocks, the sites' modules, the thread that is
/// allocating and whether it has just been refused. Only the first call counts.
pub fn start(take_stock: Py<PyAny>) {
    TAKE_STOCK.get_or_init(|| take_stock);
}

/// Takes stock of a device in the copy. If that fails, the search for holders is still worth making.
pub fn take(
    py: Python<'_>,
    index: i32,
    device: &mut Device,
    thread: u64,
    at_error: bool,
) -> Option<Stocktaking> {
    let blocks = device.blocks(at_error)?;
    let json =
        TAKE_STOCK.get()?.bind(py).call1((blocks.live, blocks.modules, thread, at_error)).ok()?;
    Some((index, blocks.occasion, json.cast::<PyString>().ok()?.to_string_lossy().into_owned()))
}

/// Keeps the inventory if it is of this device.
pub fn record(index: i32, device: &mut Device, (on, occasion, json): &Stocktaking) {
    if let Some(inventory) = (*on == index).then(|| serde_json::from_str(json).ok()).flatten() {
        device.set_inventory(*occasion, inventory);
    }
}
