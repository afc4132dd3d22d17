//! Seeded mutations of what users give: reports, with every view behind the reader, and settings.

use super::*;
use rand::prelude::*;
use vramscope::render::text::Diff;
use vramscope::settings::{self, Settings};

/// Set it to run more than the usual cases.
const SCALE: &str = "VRAMSCOPE_FUZZ_SCALE";
const NUMBERS: [u64; 8] = [0, 1, 2, 999, 1 << 31, u32::MAX as u64, 1 << 63, u64::MAX];
const FRACTIONS: [f64; 5] = [0.0, -1.5, 1e-320, 1e308, -1e308];
const TEXTS: [&str; 8] = ["", " ", "/", "\x1b[2J", "\u{202e}", "\u{5b57}\u{301}", ". ", "\r\n"];

fn seeds(usual: u64) -> impl Iterator<Item = SmallRng> {
    let scale = std::env::var(SCALE).map_or(1, |scale| scale.parse().unwrap());
    (0..usual * scale).map(SmallRng::seed_from_u64)
}

/// Keeps each value's type, so that the reader lets it through to the views.
fn mutate(report: &mut Value, random: &mut SmallRng) {
    let chance = *[0.003, 0.03, 0.3, 0.9].choose(random).unwrap();
    each_value(report, &mut |key, value| match value {
        _ if key == "format" || !random.random_bool(chance) => {}
        Value::Number(number) if number.is_f64() => *value = json!(FRACTIONS.choose(random)),
        Value::Number(_) => {
            let is_narrow = ["line", "first_line", "pid", "rank", "stack", "site"].contains(&key);
            *value = json!(NUMBERS[..if is_narrow { 6 } else { 8 }].choose(random));
        }
        Value::Bool(flag) => *flag = !*flag,
        Value::String(text) if is_free_text(key) && !["name", "device"].contains(&key) => {
            *text = TEXTS.choose(random).unwrap().repeat(random.random_range(0..90));
        }
        Value::Array(items) if key != "growth" && random.random_bool(0.4) => {
            items.shuffle(random);
            items.extend_from_within(..items.len() / 2);
            items.truncate(random.random_range(0..=items.len()));
        }
        _ => {}
    });
}

fn damage(bytes: &mut Vec<u8>, random: &mut SmallRng) {
    let at = random.random_range(0..bytes.len());
    let end = (at + random.random_range(1..40)).min(bytes.len());
    match random.random_range(0..4) {
        0 => bytes[at] = random.random(),
        1 => bytes[at] = *b"09-e.\"\\,:[]{}' ".choose(random).unwrap(),
        2 if end - at < bytes.len() => drop(bytes.drain(at..end)),
        _ => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
    }
}

fn show_in_every_way(view: &View, random: &mut SmallRng) {
    let (style, report) = (Style { colour: false, ascii: random.random() }, view.report());
    let other = parsed(&sample());
    let (diff, paths) = (Diff::new(&other, report), ["a", "b"].map(Path::new));
    for text in [
        view.text(style).into(),
        view.screen(style, 24).into(),
        vramscope::render::text::brief(report, "here", style),
        diff.text(paths, style),
        Diff::new(report, report).text(paths, style),
    ] {
        assert!(checked(text).is_ascii() || !style.ascii);
    }
    for json in [view.json(), diff.json(paths)] {
        assert!(serde_json::from_str::<Value>(&json).unwrap().is_object());
    }
    assert!(report.devices.iter().all(|device| report.of_device(&device.name).is_some()));
    let mut snapshot = Vec::new();
    let exported = vramscope::snapshot::export_report(report, &mut snapshot);
    assert_eq!(exported.is_ok(), vramscope::snapshot::is_snapshot(&snapshot));
    assert!(vramscope::render::html::render(report, &view.preface()).contains("</html>"));
}

#[test]
fn absurd_values_never_break_a_view() {
    let bases = [sample(), serde_json::from_str(EARLIEST).unwrap(), trained(20, 1 << 20)];
    for mut random in seeds(100) {
        let (folder, base) = (tempfile::tempdir().unwrap(), bases.choose(&mut random).unwrap());
        for rank in 0..random.random_range(1..4) {
            let mut report = base.clone();
            report["process"]["rank"] = rank.into();
            mutate(&mut report, &mut random);
            save(folder.path(), &format!("{rank}/report.json"), report.to_string());
        }
        let view = view(folder.path());
        assert_eq!(view.run.faults, []);
        show_in_every_way(&view, &mut random);
    }
}

#[test]
fn damaged_bytes_are_shown_or_refused_briefly() {
    let (folder, mut outcomes) = (tempfile::tempdir().unwrap(), [0; 2]);
    for mut random in seeds(300) {
        let mut bytes = SAMPLE.as_bytes().to_vec();
        (0..random.random_range(1..4)).for_each(|_| damage(&mut bytes, &mut random));
        let result = view_of(&save(folder.path(), "report.json", bytes), Choice::default());
        outcomes[usize::from(result.is_ok())] += 1;
        match result {
            Ok(view) => show_in_every_way(&view, &mut random),
            Err(fault) => assert!((10..400).contains(&fault.why.0.chars().count()), "{fault}"),
        }
    }
    assert!(outcomes.iter().all(|&count| count >= 10), "{outcomes:?}");
}

#[test]
fn settings_are_refused_or_reach_children_unchanged() {
    const ITEMS: [&str; 14] = [
        "backend:vramscope",
        "report_dir:'my runs, ''old'''",
        "\u{201c}driver:host\u{201d}",
        "host_capacity_mb:512",
        "trace:True",
        "trace_limit_mb:18446744073709551615",
        "max_split_size_mb:64",
        "max_non_split_rounding_mb:1024",
        "large_segment_size_mb:32",
        "roundup_power2_divisions:[256:1,9223372036854775808:2,>:4]",
        "garbage_collection_threshold:0.8",
        "per_process_memory_fraction:1e-3",
        "expandable_segments:True",
        "throw_on_cudamalloc_oom:True",
    ];
    let mut outcomes = [0; 2];
    for mut random in seeds(20_000) {
        let count = random.random_range(1..5);
        let items = Vec::from_iter(ITEMS.choose_multiple(&mut random, count).copied());
        let mut bytes = items.join(",").into_bytes();
        (0..random.random_range(0..3)).for_each(|_| damage(&mut bytes, &mut random));
        let text = String::from_utf8_lossy(&bytes);
        let result = Settings::default().with(&text);
        outcomes[usize::from(result.is_ok())] += 1;
        if let Ok(parent) = result {
            let child = Settings::default().with(&parent.for_children());
            let child = child.and_then(|child| child.with(&parent.for_pytorch()));
            assert_eq!(child.as_ref(), Ok(&parent), "{text}");
            assert!(settings::backend(&text).is_ok(), "{text}");
            assert_eq!(parent.changed_to(&text).map(|it| it.policy), Ok(parent.policy), "{text}");
        }
    }
    assert!(outcomes.iter().all(|&count| count >= 2000), "{outcomes:?}");
}
