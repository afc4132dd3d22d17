//! `vramscope whatif`: replays a trace on the model driver under several settings, finds the
//! smallest card for each, and advises which to use.

use crate::exit::{CommandResult, FAILED, Stop, USAGE_ERROR};
use crate::installation::Installation;
use crate::layout::{self, mebibytes};
use crate::traces::{self, OpenedTrace};
use clap::Args;
use serde_json::json;
use std::path::PathBuf;
use vramscope::pool::PoolError;
use vramscope::replay::{Fit, ROOMY, replay, smallest_card};
use vramscope::settings::{BACKEND, Settings};
use vramscope::trace::Trace;
use vramscope::units::count;
use vramscope::util::os::say;

/// The settings that are always tried. The empty one is the default.
const USUAL: [&str; 7] = [
    "",
    "max_split_size_mb:32",
    "max_split_size_mb:64",
    "max_split_size_mb:128",
    "max_split_size_mb:256",
    "max_split_size_mb:512",
    "expandable_segments:True",
];
/// A change of settings is advised if it saves one part in this many.
const WORTHWHILE: u64 = 100;
/// A trace with at least this many events gets a notice that replaying it will take a while.
const LONG: usize = 2_000_000;

#[derive(Args)]
pub struct Whatif {
    /// A trace, or the folder of a run that had trace:True
    trace: PathBuf,
    /// Also try these settings, as in PYTORCH_CUDA_ALLOC_CONF; may be repeated
    #[arg(long = "try", value_name = "KEY:VALUE,...")]
    others: Vec<String>,
    /// Print JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
}

/// The results of replaying the trace under one choice of settings.
struct Row {
    /// The settings as PyTorch spells them. Empty for the default.
    settings: String,
    /// Whether these settings place blocks as the recorded job's did.
    is_recorded: bool,
    /// The peak of reserved bytes on a card with room to spare. `None` if even that replay fails.
    reserved: Option<u64>,
    /// The smallest card that the trace fits, if there is one.
    fit: Option<Fit>,
    /// Whether the trace fits in the memory that the job had when it ran out. `None` if it did not
    /// run out, or the trace does not say how much it had.
    fits_room: Option<bool>,
}

impl Whatif {
    /// Replays the trace under the usual, the requested and the recorded settings, and prints the
    /// results with advice.
    pub fn run(self, _: &Installation) -> CommandResult {
        let parse = |text: &str| Settings::default().with(text);
        let texts = USUAL.into_iter().chain(self.others.iter().map(String::as_str));
        let asked: Result<Vec<_>, _> = texts.map(parse).collect();
        let asked = asked.map_err(|error| Stop(USAGE_ERROR, error.0))?;
        let OpenedTrace { trace, summary, mut notes } = traces::open(&self.trace)?;
        let recorded = parse(&trace.header.settings).unwrap_or_else(|error| {
            notes.push(format!("The default stands in for the job's own settings: {error}."));
            Settings::default()
        });
        let rows = replay_each(&trace, asked, recorded)?;
        let (change, advice) = advise(&rows, trace.fatal.and_then(|fatal| fatal.room));
        if rows.iter().any(|row| row.is_recorded && row.fits_room == Some(true)) {
            notes.push(
                "Unlike the job, its replay fits in the memory that the job had. So timing, \
                 another process or a changed setting played a part that the trace does not show."
                    .into(),
            );
        }
        notes.extend(rows.iter().filter_map(|row| layout::unsteadiness(row.name(), &row.fit?)));
        if self.json {
            let rows = Vec::from_iter(rows.iter().map(Row::json));
            layout::json(json!({
                "format": 1, "trace": summary, "settings": rows,
                "use": change, "advice": advice, "notes": notes,
            }));
            return Ok(());
        }
        layout::paragraph(&summary.to_string());
        let heads = ["setting", "smallest card", "x live", "reserved", "x live"];
        layout::table(heads, rows.iter().map(|row| row.cells(trace.peak_live)).collect());
        notes.push(
            "The smallest card is the least that a search found, and leaves out the CUDA context \
             and other libraries. Reserved is the peak with room to spare."
                .into(),
        );
        [advice].iter().chain(&notes).for_each(|text| layout::paragraph(text));
        Ok(())
    }
}

/// Measures each choice of settings on a thread of its own. One that places blocks as an earlier
/// one does is skipped.
fn replay_each(trace: &Trace, asked: Vec<Settings>, recorded: Settings) -> Result<Vec<Row>, Stop> {
    let places_alike = |one: &Settings, other: &Settings| {
        one.policy == other.policy && one.memory_fraction == other.memory_fraction
    };
    let mut all: Vec<Settings> = Vec::new();
    for settings in asked.into_iter().chain([recorded.clone()]) {
        if !all.iter().any(|earlier| places_alike(earlier, &settings)) {
            all.push(settings);
        }
    }
    if trace.ops.len() >= LONG {
        let events = count(trace.ops.len() as u64, "event");
        say(&format!(
            "vramscope: replaying {events} about 20 times for each of {} settings\n",
            all.len()
        ));
    }
    std::thread::scope(|threads| {
        let replays = Vec::from_iter(all.iter().map(|settings| {
            let is_recorded = places_alike(settings, &recorded);
            threads.spawn(move || Row::measure(trace, settings, is_recorded))
        }));
        let failed = |why: String| Stop(FAILED, format!("the replay failed: {why}"));
        let rows = replays.into_iter().map(|replay| replay.join());
        let rows = Vec::from_iter(rows).into_iter().map(|joined| match joined {
            Ok(row) => row.map_err(|error| failed(error.to_string())),
            Err(_) => Err(failed("it met a fault in vramscope".into())),
        });
        rows.collect()
    })
}

impl Row {
    fn measure(trace: &Trace, settings: &Settings, is_recorded: bool) -> Result<Self, PoolError> {
        let on_card = |card| replay(trace, settings, card);
        let reserved = on_card(ROOMY)?.map(|run| run.reserved);
        let fit = reserved.map(|reserved| smallest_card(trace.peak_live, reserved, ROOMY, on_card));
        // The job's room already allows for its own memory fraction, which must not apply twice.
        let mut whole = settings.clone();
        whole.memory_fraction = if is_recorded { 1.0 } else { settings.memory_fraction };
        let in_room = trace.fatal.and_then(|fatal| Some(replay(trace, &whole, fatal.room?)));
        Ok(Self {
            settings: settings.for_pytorch(),
            is_recorded,
            reserved,
            fit: fit.transpose()?.flatten(),
            fits_room: in_room.transpose()?.map(|run| run.is_some()),
        })
    }

    fn name(&self) -> &str {
        if self.settings.is_empty() { "default" } else { &self.settings }
    }

    /// The smallest card that the trace can be relied on to fit, or `u64::MAX` if there is none.
    fn needs(&self) -> u64 {
        self.fit.map_or(u64::MAX, |fit| fit.safe)
    }

    fn cells(&self, peak_live: u64) -> [String; 5] {
        let pair = |bytes: Option<u64>| match bytes {
            Some(bytes) => [mebibytes(bytes), format!("{:.3}", bytes as f64 / peak_live as f64)],
            None => ["none".into(), String::new()],
        };
        let [[card, card_ratio], [reserved, reserved_ratio]] =
            [self.fit.map(|fit| fit.card), self.reserved].map(pair);
        let mark = if self.is_recorded { " (as recorded)" } else { "" };
        [format!("{}{mark}", self.name()), card, card_ratio, reserved, reserved_ratio]
    }

    fn json(&self) -> serde_json::Value {
        json!({
            "settings": self.settings,
            "recorded": self.is_recorded,
            "reserved": self.reserved,
            "smallest_card": self.fit.map(|fit| fit.card),
            "fails_at": self.fit.and_then(|fit| fit.fails_at),
            "safe_card": self.fit.map(|fit| fit.safe),
            "fits_room": self.fits_room,
        })
    }
}

/// The settings to change to, if any, and the advice in words. `room` is what the job had when it
/// ran out of memory.
fn advise(rows: &[Row], room: Option<u64>) -> (Option<&str>, String) {
    let recorded = rows.iter().find(|row| row.is_recorded).unwrap_or(&rows[0]);
    let best = rows.iter().min_by_key(|row| (row.fits_room == Some(false), row.needs()));
    let best = best.unwrap_or(recorded);
    let saving = recorded.needs().saturating_sub(best.needs());
    let rescues = (recorded.fits_room, best.fits_room) == (Some(false), Some(true));
    let is_worthwhile = rescues || saving >= recorded.needs() / WORTHWHILE;
    let variable = format!("backend:{BACKEND},{}", best.settings);
    let variable = format!("PYTORCH_CUDA_ALLOC_CONF={}", variable.trim_end_matches(','));
    let needs = mebibytes(best.needs());
    let advice = match room.map(mebibytes) {
        Some(room) if best.fits_room == Some(false) => {
            let advice = format!(
                "No setting helps enough: the job had {room}, and the best, {}, needs {needs}. \
                 Make the job smaller, or use a larger card.",
                best.name()
            );
            return (None, advice);
        }
        _ if !is_worthwhile => "Keep the settings: no other needs a card 1% smaller.".into(),
        Some(room) => format!("Use {variable}. It needs {needs}, and the job had {room}."),
        None => format!("Use {variable}. It needs {needs}, which is {} less.", mebibytes(saving)),
    };
    (is_worthwhile.then_some(&best.settings), advice)
}
