//! Recording each device's events into a file beside the report.

use super::{SETUP, TIE_BREAK, each_device, note, reporting};
use crate::sync::lock;
use std::io;
use vramscope::device::{Device, DeviceName};
use vramscope::pool::TieBreak;
use vramscope::trace::{Destination, EXTENSION, Ending, Header, Opened, Recorder};
use vramscope::util::os::KeptFile;

/// The destination of one device's trace: a file in this process's report folder.
struct BesideReport(DeviceName);

impl Destination for BesideReport {
    fn device(&self) -> u32 {
        self.0.index()
    }

    fn open(&mut self) -> io::Result<Opened> {
        let setup = lock(&SETUP).as_ref().map(|setup| (setup.settings.clone(), setup.run.clone()));
        let (settings, run) = setup.unwrap_or_default();
        let header = Header {
            vramscope: env!("CARGO_PKG_VERSION").into(),
            device: self.0.to_string(),
            settings: settings.for_pytorch(),
            ties_by_address: TIE_BREAK.get() == Some(&TieBreak::LowestAddress),
        };
        let name = format!("{}.{EXTENSION}", header.device.replace(':', ""));
        let in_folder =
            |error| io::Error::other(format!("{}: {error}", settings.report_dir.display()));
        let file = reporting::own_folder(&settings.report_dir.join(run))
            .and_then(|folder| std::fs::File::create(folder.join(name)))
            .and_then(KeptFile::new)
            .map_err(in_folder)?;
        Ok(Opened { file: Box::new(file), header, limit: settings.trace_limit })
    }

    /// Notes why the trace ended. The text names no device, so a fault that they share is printed
    /// once.
    fn stopped(&mut self, why: &str) {
        note(format!("The job goes on without its trace, because {why}."));
    }
}

/// Starts recording the device's trace.
pub fn start(device: &mut Device) {
    Recorder::attach(&mut device.pool, Box::new(BesideReport(device.name)));
}

/// Ends every recording, and waits for the files.
pub fn finish() {
    let end = |device: &mut Device| {
        let fatal = device.history().and_then(|history| history.errors.fatal());
        let ending = Ending { stopped: None, out_of_memory_in: fatal.map(|it| it.card.room()) };
        Some((device.name, device.pool.listener::<Recorder>()?.end(ending)))
    };
    let endings: Vec<_> = each_device().filter_map(|mut device| end(&mut device)).collect();
    for (name, wait) in endings {
        if let Err(error) = wait() {
            BesideReport(name).stopped(&format!("no thread could be started for it: {error}"));
        }
    }
}
