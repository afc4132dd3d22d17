//! Settings as people type them.

use proptest::prelude::*;
use vramscope::settings::{RankHints, RescueMode, Settings, anchored, quote, ranks_on_host};
use vramscope::units::MIB;

fn read(text: &str) -> Result<Settings, String> {
    Settings::default().with(text).map_err(|error| error.to_string())
}

#[test]
fn spelling_does_not_matter() {
    let expected = read("backend:vramscope,max_split_size_mb:64,report_dir:My Runs,pinned_use_background_threads:True").unwrap();
    assert_eq!(
        (expected.policy.max_split_size, expected.report_dir.to_str()),
        (64 * MIB, Some("My Runs"))
    );
    assert_eq!(expected.for_pytorch(), "max_split_size_mb:64,pinned_use_background_threads:True");
    for text in [
        " BACKEND : VRAMscope , Max_Split_Size_MB : 64 ,, report_dir : My Runs , pinned_use_background_threads:true,",
        "\"backend:vramscope,max_split_size_mb:64,report_dir:'My Runs',pinned_use_background_threads:TRUE\"",
        "'backend':'vramscope','max_split_size_mb:64',report_dir:\"My Runs\",pinned_use_background_threads:'True'",
        "\u{feff}\u{201c}backend:vramscope,\u{a0}max_split_size_mb:64\r\nreport_dir:My Runs,pinned_use_background_threads:True\u{201d}\r\n",
    ] {
        assert_eq!(read(text).as_ref(), Ok(&expected), "{text}");
    }
}

#[test]
fn a_mistake_is_named_with_its_cure() {
    for (text, words) in [
        ("max_split_size:64", "did you mean `max_split_size_mb`?"),
        ("colour:red", "the settings are backend, call_itself,"),
        ("max_split_size_mb=64", "as in `max_split_size_mb:64`"),
        ("max_split_size_mb:1GB", "a whole number of MiB"),
        ("max_split_size_mb:-1", "a whole number of MiB"),
        ("max_split_size_mb:8", "must be at least 20"),
        ("max_split_size_mb:32,large_segment_size_mb:64", "must be at least 64"),
        ("max_split_size_mb:1,024", "`024` is not of the form key:value"),
        ("garbage_collection_threshold:1", "above 0 and below 1"),
        ("per_process_memory_fraction:nan", "from 0 to 1"),
        ("roundup_power2_divisions:3", "a power of two"),
        ("roundup_power2_divisions:[256:1", "never closed"),
        ("expandable_segments:yes", "True or False"),
        ("backend:vramscope;driver:host", "with a comma before the next setting"),
        ("report_dir:'runs", "never closed"),
        ("rescue:yes", "True, False or always"),
        ("spill_limit_mb:4GB", "a whole number of MiB"),
        ("trace:job.trace", "True or False"),
        ("trace_limit_mb:0", "at least 1"),
        ("report_dir:", "the path of a folder"),
        ("report_dir:s3://bucket/runs", "not a URL"),
        ("report_dir:'gs:/bucket'", "not a URL"),
        ("metrics_file:", "the path of a file"),
        ("metrics_file:True", "such as job.prom"),
        ("metrics_file:s3://bucket/job.prom", "not a URL"),
        ("call_itself:cudaMallocAsync", "vramscope or native"),
    ] {
        let error = read(text).unwrap_err();
        assert!(error.contains(words), "{text}: {error}");
    }
}

#[test]
fn a_change_at_run_time_resets_what_pytorch_resets() {
    let before = read("max_split_size_mb:64,large_segment_size_mb:32").unwrap();
    let after = before.changed_to("garbage_collection_threshold:0.5").unwrap().policy;
    assert_eq!(
        (after.max_split_size, after.large_segment, after.collection_threshold),
        (u64::MAX, 32 * MIB, 0.5)
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 5000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn children_get_the_same_settings(folder in "[a-c ,:'\"\\[\\]\u{e9}]{1,12}", capacity in 2..9999u64) {
        let text = format!("report_dir:{},driver:host,host_capacity_mb:{capacity},trace:True,trace_limit_mb:{capacity},max_split_size_mb:64", quote(&folder));
        let parent = read(&text).unwrap();
        prop_assert_eq!(parent.report_dir.to_str(), Some(&*folder));
        prop_assert_eq!(read(&parent.for_children()).unwrap().with(&parent.for_pytorch()), Ok(parent));
    }

    #[test]
    fn any_text_is_read_or_refused(text in "(roundup_power2_divisions:|report_dir:|[:,'\"\\[\\]> \u{201c}\u{201d}\n]|[0-9]{1,3}){0,12}") {
        if let Ok(settings) = read(&text) {
            prop_assert_eq!(read(&settings.for_pytorch()).map(|again| again.policy), Ok(settings.policy));
        }
    }
}

#[test]
fn children_inherit_the_holders_and_the_name() {
    let settings = read("holders: false,call_itself:Native").unwrap();
    assert!(read("").unwrap().holders && !settings.holders && settings.for_pytorch().is_empty());
    assert_eq!(read(&settings.for_children()), Ok(settings));
}

#[test]
fn the_metrics_file_is_anchored_reaches_children_and_can_be_switched_off() {
    let (here, home) = (std::env::current_dir().unwrap(), std::env::home_dir().unwrap());
    for (text, expected) in [
        ("'a, b/Job.prom'", here.join("a, b/Job.prom")),
        ("./out/", here.join("out/")),
        ("~/out/", home.join("out/")),
    ] {
        let settings = anchored(read(&format!("Metrics_File: {text}")).unwrap()).unwrap();
        let child = read(&settings.for_children()).unwrap();
        assert_eq!(child.metrics_file.as_ref().unwrap().as_os_str(), expected.as_os_str());
        assert_eq!(child.for_pytorch(), "");
        assert_eq!(child.with("metrics_file:False").unwrap().metrics_file, None);
    }
}

#[test]
fn the_innermost_launcher_gives_the_rank() {
    let rank = |variables: &str, in_group, spawned_as| {
        RankHints { in_group, spawned_as }.rank(|name| {
            let mut items = variables.split(' ').filter_map(|item| item.split_once('='));
            items.find(|item| item.0 == name).map(|item| item.1.into())
        })
    };
    for (variables, in_group, spawned_as, expected) in [
        ("", None, None, None),
        ("SLURM_PROCID=0", None, None, Some(0)),
        ("SLURM_PROCID=0", None, Some(2), Some(2)),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=1", Some(6), Some(2), Some(6)),
        ("RANK=3 LOCAL_RANK=1 SLURM_PROCID=1", None, Some(0), Some(3)),
        ("SLURM_PROCID=1 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4", None, None, Some(0)),
        ("SLURM_PROCID=0 PMI_RANK=3 PMI_SIZE=4 LOCAL_RANK=1", None, None, Some(3)),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0", None, Some(1), Some(1)),
        ("SLURM_PROCID=0 LOCAL_RANK=1 NODE_RANK=0", None, None, Some(1)),
        ("LOCAL_RANK=1 NODE_RANK=2 LOCAL_WORLD_SIZE=4", None, None, Some(9)),
        ("LOCAL_RANK=1 NODE_RANK=2", None, None, None),
        ("LOCAL_RANK=-1 RANK=", None, None, None),
    ] {
        assert_eq!(rank(variables, in_group, spawned_as), expected, "{variables}");
    }
}

#[test]
fn rescue_is_off_by_default_reaches_children_and_is_hidden_from_pytorch() {
    let settings = read("Rescue:ALWAYS,spill_limit_mb:64").unwrap();
    assert_eq!((settings.rescue, settings.spill_limit), (RescueMode::Always, Some(64 * MIB)));
    for settings in [settings, read("rescue:true").unwrap()] {
        assert_eq!(
            (read(&settings.for_children()), &*settings.for_pytorch()),
            (Ok(settings.clone()), "")
        );
    }
    assert!(read("spill_limit_mb:64").unwrap().notices()[0].contains("without rescue:True"));
}

#[test]
fn the_ranks_of_a_host_are_counted_from_the_launcher_or_else_from_the_group() {
    for (variables, group, expected) in [
        ("", None, 1),
        ("LOCAL_WORLD_SIZE=8 WORLD_SIZE=512 SLURM_STEP_TASKS_PER_NODE=1(x64)", Some(512), 8),
        ("LOCAL_WORLD_SIZE=1 WORLD_SIZE=4", Some(4), 1),
        ("SLURM_STEP_TASKS_PER_NODE=4(x2),6", None, 6),
        ("SLURM_STEP_TASKS_PER_NODE=1", Some(4), 4),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=2", Some(64), 2),
        ("WORLD_SIZE=512 LOCAL_WORLD_SIZE=many", None, 16),
    ] {
        let variable = |name: &str| {
            variables
                .split(' ')
                .find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()))
        };
        assert_eq!(ranks_on_host(group, variable), expected, "{variables}");
    }
}
