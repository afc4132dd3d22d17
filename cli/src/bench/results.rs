//! Measuring each allocator, and showing the figures.

use super::gpu::Gpu;
use crate::layout::{self, mebibytes};
use crate::traces::Summary;
use serde_json::json;
use vramscope::driver::PAGE_GRAIN;
use vramscope::replay::{Fit, Run, smallest_card};
use vramscope::trace::Trace;
use vramscope::units::size;

/// One allocator in the comparison.
pub struct Contender {
    /// The name of its row.
    pub name: &'static str,
    /// Whether it is vramscope's allocator, rather than PyTorch's.
    pub is_ours: bool,
    /// Its settings, as in `PYTORCH_CUDA_ALLOC_CONF`.
    pub settings: &'static str,
}

const EXPANDABLE: &str = "expandable_segments:True";
/// Every allocator that is compared. The first two are PyTorch's, which need a GPU.
pub static ALL: [Contender; 4] = [
    Contender { name: "PyTorch default", is_ours: false, settings: "" },
    Contender { name: "PyTorch expandable", is_ours: false, settings: EXPANDABLE },
    Contender { name: "vramscope segments", is_ours: true, settings: "" },
    Contender { name: "vramscope pages", is_ours: true, settings: EXPANDABLE },
];

/// The measurements of one allocator.
struct Row {
    name: &'static str,
    /// The fastest replay on the whole card. `None` if the trace runs out of memory there.
    roomy: Option<Run>,
    /// The smallest card that the trace fits, if there is one.
    fit: Option<Fit>,
}

/// The results of a comparison, with a row for each allocator.
pub struct Measured {
    rows: Vec<Row>,
    steps: u64,
    /// The GPU that was used. `None` for the model driver.
    card: Option<Gpu>,
}

/// The JSON names of a row's figures.
const FIGURES: [&str; 5] =
    ["reserved", "smallest_card", "calls_per_step", "calls_per_step_on_smallest_card", "seconds"];

impl Measured {
    /// Times each contender `rounds` times, then searches for its smallest card. `replay_on`
    /// replays on a card of a given size, or with `None` on the whole one, which has `free` bytes.
    pub fn by(
        mut replay_on: impl FnMut(&Contender, Option<u64>) -> Result<Option<Run>, String>,
        contenders: &[Contender],
        free: u64,
        trace: &Trace,
        rounds: u32,
    ) -> Result<Self, String> {
        let mut rows = Vec::from_iter(contenders.iter().map(|it| Row {
            name: it.name,
            roomy: None,
            fit: None,
        }));
        // They take turns, so that a busy moment on the machine favours none.
        for _ in 0..rounds {
            for (row, contender) in rows.iter_mut().zip(contenders) {
                let runs = replay_on(contender, None)?.into_iter().chain(row.roomy);
                row.roomy = runs.min_by(|one, other| one.seconds.total_cmp(&other.seconds));
            }
        }
        for (row, contender) in rows.iter_mut().zip(contenders) {
            let Some(Run { reserved, .. }) = row.roomy else { continue };
            let largest = free / PAGE_GRAIN * PAGE_GRAIN;
            let replay_on = |card| replay_on(contender, Some(card));
            row.fit = smallest_card(trace.peak_live, reserved, largest, replay_on)?;
        }
        Ok(Self { rows, steps: trace.steps, card: None })
    }

    /// Records the GPU that the replays ran on.
    pub fn on(self, card: Gpu) -> Self {
        Self { card: Some(card), ..self }
    }

    /// A row's figures, in the order of [`FIGURES`]. One that was not measured is `None`.
    fn figures(&self, Row { roomy, fit, .. }: &Row) -> [Option<f64>; 5] {
        // No replay can do without the driver, so 0 means that the calls were not seen.
        let calls =
            |run: Run| (run.driver_calls > 0).then(|| run.driver_calls as f64 / self.steps as f64);
        [
            roomy.map(|run| run.reserved as f64),
            fit.map(|fit| fit.card as f64),
            roomy.and_then(calls),
            fit.and_then(|fit| calls(fit.run)),
            roomy.map(|run| run.seconds),
        ]
    }

    /// Each of a row's figures divided by that of the first row.
    fn ratios(&self, row: &Row) -> [Option<f64>; 5] {
        let (own, first) = (self.figures(row), self.figures(&self.rows[0]));
        std::array::from_fn(|at| Some(own[at]? / first[at]?))
    }

    /// Prints the results as a table or as JSON, with `notes` and each row's caveats.
    pub fn print(&self, summary: &Summary, mut notes: Vec<String>, as_json: bool) {
        notes.extend(self.rows.iter().filter_map(Row::caveat));
        notes.extend(self.rows.iter().filter_map(|row| layout::unsteadiness(row.name, &row.fit?)));
        if as_json {
            let rows = Vec::from_iter(self.rows.iter().map(|row| self.json(row)));
            return layout::json(json!({
                "format": 1, "trace": summary, "gpu": self.card, "allocators": rows, "notes": notes,
            }));
        }
        layout::paragraph(&summary.to_string());
        if let Some(Gpu { name, free, pytorch }) = &self.card {
            let free = size(*free);
            layout::paragraph(&format!(
                "Replayed through PyTorch {pytorch} on {name}, with {free} free."
            ));
        }
        let heads =
            ["allocator", "reserved", "smallest card", "calls a step", "on that card", "time"];
        layout::table(heads, self.rows.iter().map(|row| self.cells(row)).collect());
        notes.push(format!(
            "Ratios are to {}. Calls are the driver calls that allocate, free, map, unmap or grant \
             access to memory, on the whole card and on the smallest. Time is the host's, for the \
             allocator's part of the job alone.",
            self.rows[0].name
        ));
        notes.iter().for_each(|note| layout::paragraph(note));
    }

    fn cells(&self, row: &Row) -> [String; 6] {
        let bytes = |bytes: f64| mebibytes(bytes as u64);
        let calls = |calls: f64| format!("{calls:.1}");
        let time = |seconds: f64| format!("{:.1} ms", 1e3 * seconds);
        let spellings: [fn(f64) -> String; 5] = [bytes, bytes, calls, calls, time];
        let (figures, ratios) = (self.figures(row), self.ratios(row));
        let cell = |at: usize| {
            let ratio = ratios[at].map(|ratio| format!(" {ratio:.2}x")).unwrap_or_default();
            figures[at].map_or("none".into(), spellings[at]) + &ratio
        };
        std::array::from_fn(|column| column.checked_sub(1).map_or(row.name.into(), cell))
    }

    fn json(&self, row: &Row) -> serde_json::Value {
        let [_, _, calls, calls_on_smallest, seconds] = self.figures(row);
        let ratios = FIGURES.into_iter().zip(self.ratios(row));
        json!({
            "name": row.name,
            "reserved": row.roomy.map(|run| run.reserved),
            "smallest_card": row.fit.map(|fit| fit.card),
            "fails_at": row.fit.and_then(|fit| fit.fails_at),
            "calls_per_step": calls,
            "calls_per_step_on_smallest_card": calls_on_smallest,
            "seconds": seconds,
            "ratios": serde_json::Value::from_iter(ratios),
        })
    }
}

impl Row {
    fn caveat(&self) -> Option<String> {
        let caveat = match self.roomy {
            None => "runs out of memory on this card",
            Some(Run { driver_calls: 0, .. }) => "calls the driver in a way that cannot be counted",
            Some(Run { retries: 1.., .. }) => {
                "filled this card, and would reserve more on a larger one"
            }
            Some(_) => return None,
        };
        Some(format!("{} {caveat}.", self.name))
    }
}
