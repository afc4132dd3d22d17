//! A process's metrics in Prometheus's text format, for node_exporter's textfile collector.
//!
//! The collector merges all the files of a folder. It rejects a series that two of them have, so
//! each series names its file. It also rejects timestamps on samples, so the time is a metric.

mod file;

pub use file::{MetricsFile, is_collected};

use crate::device::{DeviceName, Metrics};
use crate::report::Process;

/// What one process has to show at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Exposition {
    /// The process, of which the host, the id and the rank become labels.
    pub process: Process,
    /// Each device that it has used, with the GPU's UUID if that is known.
    pub devices: Vec<(DeviceName, Option<String>, Metrics)>,
    /// Whether more figures will follow.
    pub is_running: bool,
    /// The moment, in seconds since 1970.
    pub time: f64,
}

impl Exposition {
    /// The exposition of this moment.
    pub fn new(
        process: Process,
        devices: Vec<(DeviceName, Option<String>, Metrics)>,
        is_running: bool,
    ) -> Self {
        Self { process, devices, is_running, time: crate::units::now() }
    }

    /// The text for a file of this name. A figure that is not known has no sample, and a label that
    /// is not known is empty, which to Prometheus is the same as absent.
    pub fn render(&self, file_name: &str) -> String {
        let Process { host, pid, rank, .. } = &self.process;
        let rank = rank.map(|rank| rank.to_string()).unwrap_or_default();
        let labels = Vec::from_iter(self.devices.iter().map(|(device, uuid, _)| {
            let uuid = uuid.as_deref().unwrap_or_default();
            let [uuid, host, file] = [uuid, host, file_name].map(escaped);
            format!(
                r#"rank="{rank}",gpu_uuid="{uuid}",device="{device}",host="{host}",pid="{pid}",file="{file}""#
            )
        }));
        let (mut text, mut latest) = (String::new(), String::new());
        let mut sample = |name: &str, kind: &str, help: &str, labels: &str, value: f64| {
            if latest != name {
                text +=
                    &format!("# HELP vramscope_{name} {help}\n# TYPE vramscope_{name} {kind}\n");
                latest = name.into();
            }
            text += &format!("vramscope_{name}{{{labels}}} {value}\n");
        };
        for (at, (metric, role)) in Metrics::names().enumerate() {
            let (suffix, kind) =
                if metric.is_counter() { ("_total", "counter") } else { ("", "gauge") };
            let name = format!("{}{suffix}", metric.name);
            let role = role.map(|role| format!(r#",role="{role}""#)).unwrap_or_default();
            for ((.., metrics), labels) in self.devices.iter().zip(&labels) {
                if let Some(value) = metrics.values()[at] {
                    sample(&name, kind, metric.help, &format!("{labels}{role}"), value);
                }
            }
        }
        for (name, help, value) in [
            (
                "running",
                "0 once the process has exited, unless it was killed.",
                f64::from(self.is_running),
            ),
            ("written_timestamp_seconds", "When the figures were taken.", self.time),
        ] {
            labels.iter().for_each(|labels| sample(name, "gauge", help, labels, value));
        }
        text
    }
}

fn escaped(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
