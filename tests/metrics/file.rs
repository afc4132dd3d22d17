//! Which process writes which file, and what a reader can find there.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Barrier;
use std::time::{Duration, SystemTime};
use tempfile::tempdir;
use vramscope::device::{DeviceName, Metrics};
use vramscope::render::prometheus::{Exposition, MetricsFile};
use vramscope::report::Process;

/// A process on `host` that has this one's id, and so is alive.
fn running(host: &str, rank: Option<u32>) -> Exposition {
    let process =
        Process { host: host.into(), pid: std::process::id(), rank, ..Process::default() };
    Exposition::new(process, vec![(DeviceName::Cuda(0), None, Metrics::unused())], true)
}

/// The name of the file that a new process gets.
fn start(exposition: &Exposition, asked: &Path) -> String {
    let path = MetricsFile::default().write(exposition, asked).unwrap();
    path.file_name().unwrap().to_str().unwrap().into()
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

fn age(path: &Path) {
    File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(90)).unwrap();
}

#[test]
fn a_file_moves_once_the_rank_is_known() {
    let (folder, mut file) = (tempdir().unwrap(), MetricsFile::default());
    let asked = folder.path().join("job.prom");
    assert_eq!(file.write(&running("a", None), &asked).unwrap(), asked);
    file.write(&running("a", Some(3)), &asked).unwrap();
    start(&running("b", Some(4)), &asked);
    assert_eq!(names(folder.path()), ["job.rank3.prom", "job.rank4.prom"]);
}

#[test]
fn a_folder_gets_a_file() {
    let folder = tempdir().unwrap();
    assert_eq!(start(&running("a", None), folder.path()), "vramscope.prom");
    start(&running("a", Some(1)), &folder.path().join("new/er/"));
    assert_eq!(names(&folder.path().join("new/er")), ["vramscope.rank1.prom"]);
}

#[test]
fn a_name_is_free_again_only_once_its_writer_is_gone() {
    let folder = tempdir().unwrap();
    let asked = folder.path().join("job.prom");
    let (mut first, mut ended) = (MetricsFile::default(), running("a", None));
    first.write(&ended, &asked).unwrap();
    assert_eq!(start(&running("b", None), &asked), "job.2.prom");
    ended.is_running = false;
    first.write(&ended, &asked).unwrap();

    // No process has this id, but only its own host can tell.
    let mut killed = running("c", None);
    killed.process.pid = u32::MAX;
    assert_eq!(start(&killed, &asked), "job.prom");
    assert_eq!(start(&running("d", None), &asked), "job.3.prom");
    let mut suspended = MetricsFile::default();
    assert_eq!(suspended.write(&running("c", None), &asked).unwrap(), asked);

    age(&asked);
    assert_eq!(start(&running("e", None), &asked), "job.prom");
    assert!(suspended.write(&running("c", None), &asked).unwrap().ends_with("job.4.prom"));
    assert!(fs::read_to_string(&asked).unwrap().contains(r#"host="e""#));
}

#[test]
fn processes_that_race_get_a_file_each_and_a_reader_sees_only_whole_ones() {
    let (folder, barrier) = (tempdir().unwrap(), &Barrier::new(8));
    let asked = &folder.path().join("job.prom");
    let whole = 1 + running("a", None).render("").lines().count();
    std::thread::scope(|scope| {
        let writers = Vec::from_iter((0..8).map(|host| {
            scope.spawn(move || {
                let (mut file, own) = (MetricsFile::default(), running(&host.to_string(), None));
                barrier.wait();
                (0..50).for_each(|_| _ = file.write(&own, asked).unwrap());
            })
        }));
        while !writers.iter().all(|it| it.is_finished()) {
            let collected = names(folder.path()).into_iter().filter(|it| it.ends_with(".prom"));
            for text in collected.flat_map(|it| fs::read_to_string(folder.path().join(it))) {
                assert_eq!(text.lines().count(), whole);
            }
        }
    });
    let host = |name| {
        let text = fs::read_to_string(folder.path().join(name)).unwrap();
        text.lines().next().unwrap().rsplit('@').next().unwrap().parse().unwrap()
    };
    let mut hosts: Vec<u32> = names(folder.path()).into_iter().map(host).collect();
    hosts.sort();
    assert_eq!(hosts, Vec::from_iter(0..8));
}

#[test]
fn the_lock_of_a_process_that_was_killed_while_writing_expires() {
    let folder = tempdir().unwrap();
    let (asked, lock) = (folder.path().join("job.prom"), folder.path().join(".job.prom.lock"));
    fs::write(&lock, "").unwrap();
    assert_eq!(start(&running("a", None), &asked), "job.2.prom");
    age(&lock);
    assert_eq!(start(&running("b", None), &asked), "job.prom");
    assert!(!lock.exists());
}

#[test]
fn what_is_not_a_metrics_file_is_left_alone() {
    let folder = tempdir().unwrap();
    let [script, link, old] =
        ["train.py", "link.prom", "old.prom"].map(|it| folder.path().join(it));
    fs::write(&script, "import torch").unwrap();
    std::os::unix::fs::symlink(&script, &link).unwrap();
    for (path, why) in [(&script, "other than metrics"), (&link, "not a regular file")] {
        let error = MetricsFile::default().write(&running("a", None), path).unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
        assert_eq!(fs::read_to_string(path).unwrap(), "import torch");
    }
    fs::write(&old, "up 1").unwrap();
    assert_eq!(start(&running("a", None), &old), "old.prom");
}
