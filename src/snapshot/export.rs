//! Exporting a trace or a report as a snapshot that PyTorch's memory viewer opens.

use super::SnapshotError;
use super::contents::{MAX_DEVICES, OWN_KEY};
use super::values::ACTIONS;
use super::writing::{Memo, Pickler};
use crate::device::DeviceName;
use crate::diagnose::{Line, MappedSegment};
use crate::pool::{Action, BlockView, Change, PoolId, SegmentView, State, Tag};
use crate::replay::{Log, replay_trace};
use crate::report::Report;
use crate::track::SiteId;
use crate::units::MIB;
use rustc_hash::FxHashMap;
use std::io::{self, Write};
use std::path::Path;

/// Stands for the site of a block that has none.
const NO_SITE: u32 = u32::MAX;

/// What is exported of one device. A site is a number that `stack` turns into lines, innermost
/// first.
struct ExportedDevice<'a> {
    index: u32,
    segments: Vec<SegmentView>,
    history: Log,
    stack: Box<dyn Fn(u32) -> Vec<Line> + 'a>,
}

/// Replays the trace at `path`, and writes a snapshot of its latest events, with their stacks, and
/// of the segments as it leaves them. `progress` is called with the file's bytes read so far, and
/// its size.
pub fn export_trace(
    path: &Path,
    out: &mut dyn Write,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<(), SnapshotError> {
    let (report, mut target) = replay_trace(path, true, progress)?;
    let history = target.device.pool.listener::<Log>().map(std::mem::take).unwrap_or_default();
    let device = &target.device;
    let stack = |site| {
        let lines =
            device.history().into_iter().flat_map(|it| it.tracker.stacks().lines(SiteId(site)));
        lines.map(Line::of).collect()
    };
    let index = index_of(device.name);
    let segments = device.pool.segments().collect();
    write(&[ExportedDevice { index, segments, history, stack: Box::new(stack) }], &report, out)
}

/// Writes a snapshot of the report's map of the segments. It has no history, since a report has
/// none. It fails if no device has a map.
pub fn export_report(report: &Report, out: &mut dyn Write) -> Result<(), SnapshotError> {
    let mut parts = Vec::new();
    for device in &report.devices {
        let (table, Some(map)) = (&device.table, &device.table.map) else { continue };
        let stack =
            |site| table.sites.get(site as usize).map_or(Vec::new(), |it| table.stack(it).0);
        let mut segments: Vec<_> = map.segments.iter().map(view_of).collect();
        segments.sort_by_key(|segment| segment.address);
        let index = index_of(DeviceName::parse(&device.name));
        parts.push(ExportedDevice {
            index,
            segments,
            history: Log::default(),
            stack: Box::new(stack),
        });
    }
    if parts.is_empty() {
        return Err(SnapshotError(
            "it has no map of the segments to export; run the job again with this vramscope".into(),
        ));
    }
    write(&parts, report, out)
}

/// The device's index in the snapshot. One that the snapshot reader would refuse becomes 0.
fn index_of(name: DeviceName) -> u32 {
    if u64::from(name.index()) < MAX_DEVICES { name.index() } else { 0 }
}

/// Turns a segment of a report's map into blocks. A stretch, which may stand for many blocks,
/// becomes at most one live, one pending and one free block.
fn view_of(segment: &MappedSegment) -> SegmentView {
    let (mut blocks, mut size) = (Vec::new(), 0u64);
    for stretch in &segment.stretches {
        let live = stretch.bytes.saturating_sub(stretch.free).saturating_sub(stretch.pending);
        let tag = Tag { site: stretch.site.unwrap_or(NO_SITE), ..Tag::default() };
        let parts =
            [(State::Live, live), (State::Pending, stretch.pending), (State::Free, stretch.free)];
        for (state, bytes) in parts.into_iter().filter(|&(_, bytes)| bytes > 0) {
            let address = segment.address.saturating_add(size);
            blocks.push(BlockView { address, size: bytes, requested: bytes, state, tag });
            size = size.saturating_add(bytes);
        }
    }
    let &MappedSegment { address, stream, paged, private, .. } = segment;
    let pool = private.then_some(PoolId(0, 1));
    SegmentView { address, size, stream, pool, small: size == 2 * MIB && !paged, paged, blocks }
}

/// Writes the pickle: the histories, the segments, and `report` without its source lines.
fn write(
    parts: &[ExportedDevice],
    report: &Report,
    out: &mut dyn Write,
) -> Result<(), SnapshotError> {
    let carried = Report { excerpts: Vec::new(), ..report.clone() };
    let mut exporter = Exporter::default();
    let mut pickle = Pickler::new(out);
    let written = (|| {
        let devices = parts.iter().map(|part| part.index + 1).max().unwrap_or(0);
        pickle.begin_dict().text("device_traces").list(0..devices, |pickle, index| {
            let part = parts.iter().find(|part| part.index == index);
            let entries = part
                .into_iter()
                .flat_map(|it| it.history.entries.iter().map(move |entry| (it, entry)));
            pickle.list(entries, |pickle, (part, entry)| exporter.entry(pickle, part, entry))
        })?;
        let segments =
            parts.iter().flat_map(|it| it.segments.iter().map(move |segment| (it, segment)));
        pickle
            .text("segments")
            .list(segments, |pickle, (part, it)| exporter.segment(pickle, part, it))?;
        pickle.text(OWN_KEY).text(&serde_json::to_string(&carried)?).end_dict();
        pickle.finish()
    })();
    written.map_err(|error| SnapshotError(format!("its export cannot be written: {error}")))
}

/// Writes entries and segments. Each frame and each stack is written once, and then fetched from
/// the pickle's memo.
#[derive(Default)]
struct Exporter {
    frames: FxHashMap<Line, Memo>,
    /// The stacks written so far, by device index and site.
    stacks: FxHashMap<(u32, u32), Memo>,
}

impl Exporter {
    /// Writes the key `frames`, and the stack of `site` as its value.
    fn frames(&mut self, pickle: &mut Pickler, part: &ExportedDevice, site: u32) -> io::Result<()> {
        pickle.text("frames");
        if let Some(&memo) = self.stacks.get(&(part.index, site)) {
            pickle.again(memo);
            return Ok(());
        }
        let lines = if site == NO_SITE { Vec::new() } else { (part.stack)(site) };
        pickle.list(lines, |pickle, line| {
            match self.frames.get(&line) {
                Some(&memo) => pickle.again(memo),
                None => {
                    pickle.begin_dict().text("filename").text(&line.file).text("name");
                    pickle.text(&line.function).text("line").number(line.line.into()).end_dict();
                    self.frames.insert(line, pickle.remember());
                }
            }
            Ok(())
        })?;
        self.stacks.insert((part.index, site), pickle.remember());
        Ok(())
    }

    fn entry(
        &mut self,
        pickle: &mut Pickler,
        part: &ExportedDevice,
        entry: &(Change, SiteId, u64),
    ) -> io::Result<()> {
        let &(Change { action, address, size, stream, pool }, site, milliseconds) = entry;
        let name = ACTIONS.iter().find(|(_, known)| *known == action).map_or("snapshot", |it| it.0);
        let place = if action == Action::OutOfMemory { "device_free" } else { "addr" };
        pickle.begin_dict().text("action").text(name).text(place).number(address);
        pickle.text("size").number(size).text("stream").number(stream);
        pickle.text("time_us").number(milliseconds.saturating_mul(1000));
        let PoolId(first, second) = pool.unwrap_or(PoolId(0, 0));
        pickle.text("pool_id").pair(first, second);
        self.frames(pickle, part, site.0)?;
        pickle.end_dict();
        Ok(())
    }

    fn segment(
        &mut self,
        pickle: &mut Pickler,
        part: &ExportedDevice,
        segment: &SegmentView,
    ) -> io::Result<()> {
        let sum = |of: fn(&BlockView) -> u64, states: &[State]| {
            let blocks = segment.blocks.iter().filter(|block| states.contains(&block.state));
            blocks.map(of).fold(0, u64::saturating_add)
        };
        let active = [State::Live, State::Pending];
        pickle.begin_dict();
        for (name, number) in [
            ("device", part.index.into()),
            ("address", segment.address),
            ("total_size", segment.size),
            ("allocated_size", sum(|block| block.size, &[State::Live])),
            ("active_size", sum(|block| block.size, &active)),
            ("requested_size", sum(|block| block.requested, &active)),
            ("stream", segment.stream),
        ] {
            pickle.text(name).number(number);
        }
        let PoolId(first, second) = segment.pool.unwrap_or(PoolId(0, 0));
        pickle.text("segment_type").text(if segment.small { "small" } else { "large" });
        pickle.text("segment_pool_id").pair(first, second);
        pickle.text("is_expandable").flag(segment.paged);
        self.frames(pickle, part, NO_SITE)?;
        pickle.text("blocks").list(&segment.blocks, |pickle, block| {
            let (state, requested, site) = match block.state {
                State::Live => ("active_allocated", block.requested, block.tag.site),
                State::Pending => ("active_pending_free", block.requested, block.tag.site),
                _ => ("inactive", 0, NO_SITE),
            };
            pickle
                .begin_dict()
                .text("address")
                .number(block.address)
                .text("size")
                .number(block.size);
            pickle.text("requested_size").number(requested).text("state").text(state);
            self.frames(pickle, part, site)?;
            pickle.end_dict();
            Ok(())
        })?;
        pickle.end_dict();
        Ok(())
    }
}
