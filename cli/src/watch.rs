//! `vramscope watch`: follows a running job by polling its report files, until every process has
//! ended.

use crate::exit::{CommandResult, Stop};
use crate::installation::Installation;
use crate::report::FailOn;
use crate::source::{self, Selection};
use crate::{layout, output};
use clap::Args;
use console::Term;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use vramscope::load::{self, Found, Life, Member, RunReader, USUAL_SILENCE};
use vramscope::render::text::{Sheet, View, WIDTH};
use vramscope::report::FILE_NAME;
use vramscope::util::os::say;

/// The shortest wait between two polls.
const PAUSE: Duration = Duration::from_millis(500);
/// The wait is at least this many times as long as the poll took, which spares a slow disk with
/// many ranks.
const REST: u32 = 4;
/// How many failed polls in a row are tolerated. A network file system can lose sight of a file
/// while it is replaced.
const MAX_MISSES: u32 = 10;

#[derive(Args)]
pub struct Watch {
    /// A run's folder, a folder of runs or a report; it need not exist yet [default: report_dir]
    path: Option<PathBuf>,
    /// Pass over the latest run, and wait for the next
    #[arg(long)]
    next: bool,
    /// Give up on a job on another host once it has written nothing for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    patience: u32,
    #[command(flatten)]
    part: Selection,
    #[command(flatten)]
    fail_on: FailOn,
}

impl Watch {
    /// Waits for a run and shows it as it changes. Once it is over, prints the full report and
    /// applies `--fail-on`.
    pub fn run(self, _: &Installation) -> CommandResult {
        let root = self.path.clone().map_or_else(source::report_dir, Ok)?;
        let mut found = self.wait(&root)?;
        let (mut reader, mut screen) = (self.part.reader(), Screen::default());
        let (mut alive, mut misses) = (Alive::default(), 0);
        loop {
            let start = Instant::now();
            match source::view(&mut reader, &found) {
                // Its process ids mean nothing here, so treat the job as another host's.
                Ok(view) if alive.writes_unseen(&view) => reader.host = None,
                Ok(view) if alive.is_over(&view, &reader, self.patience.into()) => {
                    screen.clear();
                    output::print(&String::from(view.text(output::style())))?;
                    return self.fail_on.check(&view.run);
                }
                Ok(view) if !screen.show(&view)? => return Ok(()),
                Ok(_) => misses = 0,
                Err(_) if self.awaits_its_rank(&found, &mut screen)? => {}
                Err(stop) if !screen.has_shown() || misses == MAX_MISSES => return Err(stop),
                Err(_) => misses += 1,
            }
            std::thread::sleep(PAUSE.max(REST * start.elapsed()));
            // Stay with this run even if another writes later, but list its files again, since its
            // reports can move.
            let again = |path: &Path| load::locate(path).ok().flatten();
            found = again(run_folder(&found, &root)).or_else(|| again(&root)).unwrap_or(found);
        }
    }

    /// Waits until a job has written a report at `root`. With `--next`, the latest run that is
    /// already there does not count.
    fn wait(&self, root: &Path) -> Result<Found, Stop> {
        let find = || match root.metadata() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Ok(file) if !file.is_file() && !file.is_dir() => {
                Err(Stop::at(root, "a pipe or a device cannot be watched"))
            }
            _ => load::locate(root).map_err(|why| Stop::at(root, why)),
        };
        // Other files in the folder are not a job's, and its traces come before its first report.
        let is_job = |it: &Found| it.files[0] == root || it.files[0].ends_with(FILE_NAME);
        let look = || find().map(|found| found.filter(is_job));
        let old = look()?.filter(|_| self.next).unwrap_or_default().files;
        let mut has_said = false;
        loop {
            if let Some(found) = look()?.filter(|it| !it.files.iter().any(|it| old.contains(it))) {
                return Ok(found);
            }
            if !std::mem::replace(&mut has_said, true) {
                let root = layout::printable(&root.to_string_lossy());
                say(&format!("vramscope: waiting for a job to write to {root}\n"));
            }
            std::thread::sleep(PAUSE);
        }
    }

    /// Whether the chosen rank has yet to write, while others run.
    fn awaits_its_rank(&self, found: &Found, screen: &mut Screen) -> Result<bool, Stop> {
        let Some(rank) = self.part.rank.filter(|_| !screen.has_shown()) else { return Ok(false) };
        let mut all = self.part.reader();
        all.choice.rank = None;
        let members = all.run(found, &mut |_, _| ())?.members;
        let awaits = members.iter().all(|it| it.rank != Some(rank))
            && members.iter().any(|it| it.life == Life::Running);
        if awaits && !std::mem::replace(&mut screen.has_waited, true) {
            say(&format!("vramscope: waiting for rank {rank} to write\n"));
        }
        Ok(awaits)
    }
}

/// Where more of the run's processes will appear.
fn run_folder<'a>(found: &'a Found, root: &'a Path) -> &'a Path {
    let folder = found.folder();
    let run = if found.files.len() == 1 { folder.parent() } else { Some(folder) };
    run.filter(|run| run.starts_with(root)).unwrap_or(root)
}

/// Decides whether the job is over.
///
/// It must distinguish a job that was killed from one in a container that has this host's name and
/// its own process ids. Neither process can be found here, but the second goes on writing.
#[derive(Default)]
struct Alive {
    /// Whether any process has been seen running. If so, one that disappears is taken for killed at
    /// once.
    seen: bool,
    /// Each process that could not be found, and when it had last written.
    absent: Vec<(PathBuf, Option<f64>)>,
}

impl Alive {
    /// Whether a process that cannot be found has rewritten its report since the last poll.
    fn writes_unseen(&mut self, view: &View) -> bool {
        let killed = view.run.members.iter().filter(|member| member.life == Life::Killed);
        let killed = Vec::from_iter(killed.map(|it| (it.path.clone(), it.digest.written)));
        let has_written = |(path, time): &(PathBuf, _)| {
            self.absent.iter().any(|(same, before)| same == path && before != time)
        };
        let writes = killed.iter().any(has_written);
        self.absent = killed;
        writes
    }

    /// Whether every process has exited, been killed or been given up on. One on another host is
    /// given up on after `max_silence` seconds without a report, which `--patience` sets.
    fn is_over(&mut self, view: &View, reader: &RunReader, max_silence: f64) -> bool {
        let members = &view.run.members;
        let silence = |member: &Member| member.digest.written.map(|it| view.run.now - it);
        self.seen |= members.iter().any(|member| member.life == Life::Running);
        members.iter().all(|member| match member.life {
            Life::Ended => true,
            Life::Killed => {
                self.seen || silence(member).is_none_or(|it| !(0.0..USUAL_SILENCE).contains(&it))
            }
            Life::Running if reader.host.as_ref() == Some(&member.digest.host) => false,
            Life::Running | Life::Silent => silence(member).is_none_or(|it| it > max_silence),
        })
    }
}

/// Shows the job's progress. A terminal is redrawn in place. A pipe gets a line whenever the status
/// changes, and the answer whenever that does.
#[derive(Default)]
struct Screen {
    /// How many lines of the terminal the last frame took.
    drawn: usize,
    /// The last frame, or for a pipe the last status.
    last: String,
    /// The signature of the last answer that a pipe got.
    signature: String,
    /// Whether the wait for the chosen rank has been announced.
    has_waited: bool,
}

impl Screen {
    fn has_shown(&self) -> bool {
        !self.last.is_empty()
    }

    fn clear(&mut self) {
        if self.drawn > 0 {
            let _ = Term::stdout().clear_last_lines(std::mem::take(&mut self.drawn));
        }
    }

    /// Shows `view`, and returns false if nobody reads the output any more.
    fn show(&mut self, view: &View) -> Result<bool, Stop> {
        if output::is_screen(std::io::stdout()) { self.draw(view) } else { self.log(view) }
    }

    fn draw(&mut self, view: &View) -> Result<bool, Stop> {
        let (rows, columns) = Term::stdout().size_checked().unwrap_or((24, WIDTH as u16));
        let room = usize::from(rows).saturating_sub(1).max(1);
        let text = String::from(view.screen(output::style(), room));
        let lines = text.lines().take(room).map(|it| console::truncate_str(it, columns.into(), ""));
        let frame = String::from_iter(lines.map(|line| format!("{line}\n")));
        if frame == self.last {
            return Ok(true);
        }
        // The old frame is erased and the new one drawn in one write, so that it does not flicker.
        let back = if self.drawn > 0 { format!("\r\x1b[{}A\x1b[J", self.drawn) } else { "".into() };
        (self.drawn, self.last) = (frame.lines().count(), frame);
        output::print(&(back + &self.last))
    }

    fn log(&mut self, view: &View) -> Result<bool, Stop> {
        let (status, signature, mut text) = (view.status(), view.signature(), String::new());
        if signature != self.signature {
            text += &String::from(view.answer(output::style()));
        }
        if status != self.last {
            let mut sheet = Sheet::new(output::style());
            sheet.paragraph(&format!("{} {status}", jiff::Zoned::now().strftime("%T")));
            text += &String::from(sheet);
        }
        (self.last, self.signature) = (status, signature);
        output::print(&text)
    }
}
