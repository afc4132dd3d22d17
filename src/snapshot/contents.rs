//! A snapshot's segments and histories, checked and sorted by device.

use super::SnapshotError;
use super::values::{FileBlock, HistoryEntry, Value, ValueKind, Values};
use crate::pool::{Action, Policy, PoolId};
use crate::settings::Settings;
use crate::trace::MAX_LIVE;
use crate::units::size;
use std::collections::BTreeMap;

/// A device's index must be below this.
pub const MAX_DEVICES: u64 = 1024;
/// Every address in a file must be below this. The replay puts a block above it when the block does
/// not fit at its own address.
pub const BEYOND: u64 = 1 << 62;
/// The key under which an export carries the report that it was made with.
pub const OWN_KEY: &str = "vramscope_report";

/// A segment, as the snapshot describes it.
pub struct FileSegment {
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    /// Its private pool, or `None` for the shared cache.
    pub pool: Option<PoolId>,
    /// Its blocks in address order, from its start and with nothing between them.
    pub blocks: Vec<FileBlock>,
}

/// What a snapshot holds for one device.
#[derive(Default)]
pub struct DeviceContents {
    /// The segments as they were when the snapshot was taken, in address order.
    pub segments: Vec<FileSegment>,
    /// The history, as indices into [`Values::entries`], oldest first.
    pub history: Vec<u32>,
    /// Whether a segment or the history shows that the job used expandable segments.
    pub is_expandable: bool,
}

/// A whole snapshot, checked.
pub struct Contents {
    /// By index, each device that has a segment or a history.
    pub devices: BTreeMap<u32, DeviceContents>,
    /// The job's rules for rounding and splitting, or the defaults if the file lacks them.
    pub policy: Policy,
}

type Parsed<T> = Result<T, SnapshotError>;

fn damaged(what: &str) -> SnapshotError {
    SnapshotError(format!("it is a damaged memory snapshot: {what}"))
}

fn check_range(address: u64, bytes: u64) -> Parsed<()> {
    match (address, bytes) {
        (BEYOND.., _) => Err(damaged(&format!("{address:#x} is not an address"))),
        (_, ..=MAX_LIVE) => Ok(()),
        _ => Err(damaged(&format!("a size is negative or above {}", size(MAX_LIVE)))),
    }
}

struct ContentsReader<'a> {
    values: &'a Values,
    /// How many more list items may be visited. A pickle can refer to one list many times, and so
    /// make the walk far longer than the file. No real snapshot does that.
    allowance: usize,
    devices: BTreeMap<u32, DeviceContents>,
}

impl<'a> ContentsReader<'a> {
    /// The items of a list, which are charged to the allowance. `what` names it in an error.
    fn list(&mut self, value: Value, what: &str) -> Parsed<&'a [Value]> {
        let items =
            self.values.list(value).ok_or_else(|| damaged(&format!("{what} is no list")))?;
        let left = self.allowance.checked_sub(items.len());
        self.allowance = left.ok_or_else(|| damaged("it names the same lists over and over"))?;
        Ok(items)
    }

    fn device(&mut self, index: u64) -> Parsed<&mut DeviceContents> {
        if index >= MAX_DEVICES {
            return Err(damaged(&format!("a device's number is not below {MAX_DEVICES}")));
        }
        Ok(self.devices.entry(index as u32).or_default())
    }

    fn segment(&mut self, segment: Value) -> Parsed<()> {
        let values = self.values;
        let field = |name| values.field(segment, name);
        let number = |name| field(name)?.number();
        let lacks = |name| damaged(&format!("a segment has no {name}"));
        let address = number("address").ok_or_else(|| lacks("address"))?;
        let size = number("total_size").ok_or_else(|| lacks("total_size"))?;
        check_range(address, size)?;
        let (mut blocks, mut left) = (Vec::new(), size);
        for block in self.list(field("blocks").ok_or_else(|| lacks("blocks"))?, "blocks")? {
            let at = block
                .of(ValueKind::Block)
                .ok_or_else(|| damaged("a block has no size or state"))?;
            let block = values.blocks[at as usize];
            let rest = left.checked_sub(block.size);
            left = rest.ok_or_else(|| damaged("a segment is smaller than its blocks"))?;
            blocks.push(block);
        }
        let pool = field("segment_pool_id").and_then(|pool| values.pool(pool.of(ValueKind::Pair)?));
        let stream = number("stream").unwrap_or(0);
        let device = self.device(number("device").unwrap_or(0))?;
        device.is_expandable |= number("is_expandable") == Some(1);
        device.segments.push(FileSegment { address, size, stream, pool, blocks });
        Ok(())
    }

    fn history(&mut self, index: u64, entries: Value) -> Parsed<()> {
        let values = self.values;
        for entry in self.list(entries, "a device's history")? {
            let at = match entry.thing() {
                (ValueKind::Entry, at) => at,
                (ValueKind::Other, _) => continue,
                _ => return Err(damaged("an entry of the history has no action, addr or size")),
            };
            let HistoryEntry { action, address, size, .. } = values.entries[at as usize];
            match action {
                Action::OutOfMemory => check_range(address, 0)?,
                _ => check_range(address, size)?,
            }
            let device = self.device(index)?;
            device.is_expandable |= matches!(action, Action::Map | Action::Unmap);
            device.history.push(at);
        }
        Ok(())
    }
}

impl Contents {
    /// Extracts and checks the contents of `top`, which is what `_snapshot()` returns, or the bare
    /// list of segments from `memory_snapshot()`.
    pub fn of(top: Value, values: &Values) -> Parsed<Self> {
        let is_bare = values.list(top).is_some_and(|list| {
            list.first().is_none_or(|&first| values.field(first, "blocks").is_some())
        });
        let segments = if is_bare { Some(top) } else { values.field(top, "segments") };
        let segments = segments.ok_or_else(|| {
            SnapshotError("it is a pickle, but not a memory snapshot: it lists no segments".into())
        })?;
        let mut reader =
            ContentsReader { values, allowance: values.item_count(), devices: BTreeMap::new() };
        for &segment in reader.list(segments, "segments")? {
            reader.segment(segment)?;
        }
        if let Some(histories) = values.field(top, "device_traces") {
            for (index, &history) in (0..).zip(reader.list(histories, "device_traces")?) {
                reader.history(index, history)?;
            }
        }
        let mut devices = reader.devices;
        devices.values_mut().for_each(|device| device.segments.sort_by_key(|it| it.address));
        Ok(Self { devices, policy: policy(top, values).unwrap_or_default() })
    }
}

/// The job's rules for rounding and splitting, if the file has them.
fn policy(top: Value, values: &Values) -> Option<Policy> {
    let settings = values.field(top, "allocator_settings")?;
    let text = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"]
        .iter()
        .find_map(|name| values.text(values.field(settings, name)?))?;
    Some(Policy { paged: false, ..Settings::default().with(text).ok()?.policy })
}
