//! How much more memory the host, and the container in it, can give this process.

use std::fs;
use std::path::{Path, PathBuf};

/// The files of one version of control groups.
struct Version {
    /// Where its hierarchy is mounted.
    mount: &'static str,
    /// How `/proc/self/cgroup` names its memory controller.
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` for cached files, which the kernel can drop.
    cache: [&'static str; 2],
}

const VERSIONS: [Version; 2] = [
    Version {
        mount: "sys/fs/cgroup/memory",
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_inactive_file", "total_active_file"],
    },
    Version {
        mount: "sys/fs/cgroup",
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["inactive_file", "active_file"],
    },
];

/// Host memory at one moment, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostMemory {
    /// The machine's memory, or the tightest limit of a control group.
    pub total: u64,
    /// How much more can be used before the kernel must kill a process.
    pub available: u64,
}

/// The number after `name` in a file such as `/proc/meminfo`, in the file's own unit.
pub fn figure(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

impl HostMemory {
    /// The figures for this process, or `None` if the system gives none.
    pub fn now() -> Option<Self> {
        Self::below(Path::new("/"))
    }

    fn below(root: &Path) -> Option<Self> {
        let machine = fs::read_to_string(root.join("proc/meminfo")).ok()?;
        let bytes = |name| Some(figure(&machine, name)? << 10);
        let mut memory = Self { total: bytes("MemTotal:")?, available: bytes("MemAvailable:")? };
        let machine_total = memory.total;
        for (version, folder) in control_groups(root) {
            let read = |name| fs::read_to_string(folder.join(name)).unwrap_or_default();
            let number = |name| read(name).trim().parse::<u64>().ok();
            if let Some(limit) = number(version.limit).filter(|&limit| limit < machine_total) {
                let stat = read("memory.stat");
                let cache = version.cache.iter().filter_map(|name| figure(&stat, name)).sum();
                let used = number(version.usage).unwrap_or(0).saturating_sub(cache);
                memory.total = memory.total.min(limit);
                memory.available = memory.available.min(limit.saturating_sub(used));
            }
        }
        Some(memory)
    }
}

/// The folders of this process's control group and of all above it. In a container only the last
/// may exist, since the container's own group is mounted as the root.
fn control_groups(root: &Path) -> Vec<(&'static Version, PathBuf)> {
    let listed = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut folders = Vec::new();
    for (controllers, path) in
        listed.lines().filter_map(|it| it.split_once(':')?.1.split_once(":/"))
    {
        for version in
            VERSIONS.iter().filter(|it| controllers.split(',').any(|c| c == it.controller))
        {
            let mount = root.join(version.mount);
            folders.extend(Path::new(path).ancestors().map(|group| (version, mount.join(group))));
        }
    }
    folders
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory_of(files: &[(&str, &str)]) -> (u64, u64) {
        let root = tempfile::tempdir().unwrap();
        let machine = ("proc/meminfo", "MemTotal:  1000 kB\nMemFree: 1 kB\nMemAvailable: 500 kB\n");
        for (path, text) in [machine].iter().chain(files) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let memory = HostMemory::below(root.path()).unwrap();
        (memory.total, memory.available)
    }

    #[test]
    fn a_machine_with_no_limit_has_its_own_figures() {
        let unlimited = [("proc/self/cgroup", "0::/a\n"), ("sys/fs/cgroup/a/memory.max", "max\n")];
        assert_eq!(memory_of(&unlimited), (1_024_000, 512_000));
    }

    #[test]
    fn the_limit_of_a_group_above_counts_without_its_cached_files() {
        let files = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "9000\n"),
            ("sys/fs/cgroup/job/memory.current", "8000\n"),
            ("sys/fs/cgroup/job/memory.stat", "file 999\ninactive_file 300\nactive_file 200\n"),
        ];
        assert_eq!(memory_of(&files), (9000, 1500));
    }

    #[test]
    fn a_container_on_version_1_has_its_group_at_the_root() {
        let files = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/x\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "5000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 9\ntotal_inactive_file 1100\n"),
        ];
        assert_eq!(memory_of(&files), (4000, 100));
    }
}
