//! The page survives any report, and stays within its size. tests/python/browser opens it.
//!
//! `report.json` is put together from the reports of three jobs, so that every list has an item.

use serde_json::{Value, json};
use vramscope::render::html::{MAX_SIZE, render};
use vramscope::report::Report;

fn sample() -> Value {
    serde_json::from_str(include_str!("report.json")).unwrap()
}

fn page_of(report: Value) -> Option<String> {
    let report: Report = serde_json::from_value(report).ok()?;
    Some(render(&report, &[]))
}

/// The pointer to every value below `value`, children first.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(items) => (0..).map(|at: u32| at.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    let below =
        children.into_iter().flat_map(|(key, child)| pointers(child, &format!("{at}/{key}")));
    below.chain([at.to_owned()]).collect()
}

/// The sample, with each of the changes that still leave it a report.
fn changed_throughout(change: impl Fn(&Value) -> Option<Value>) -> Value {
    let mut report = sample();
    for pointer in pointers(&sample(), "") {
        let mut changed = report.clone();
        let value = changed.pointer_mut(&pointer).unwrap();
        let Some(new) = change(value) else { continue };
        *value = new;
        if serde_json::from_value::<Report>(changed.clone()).is_ok() {
            report = changed;
        }
    }
    report
}

fn repeat(list: &mut Value, length: usize) {
    *list = list.as_array().unwrap().iter().cycle().take(length).cloned().collect();
}

#[test]
fn any_one_value_may_be_wrong() {
    let (sample, mut rendered) = (sample(), 0);
    for pointer in pointers(&sample, "") {
        let wrong = match sample.pointer(&pointer).unwrap() {
            Value::Number(_) => vec![json!(0), json!(u32::MAX), json!(u64::MAX), json!(-1e300)],
            Value::String(_) => vec![json!("")],
            Value::Bool(truth) => vec![json!(!truth)],
            _ => vec![json!([]), json!(null)],
        };
        for value in wrong {
            let mut report = sample.clone();
            *report.pointer_mut(&pointer).unwrap() = value;
            if let Some(page) = page_of(report) {
                assert!(page.contains("<h1>Fragmentation"), "{pointer}");
                rendered += 1;
            }
        }
    }
    assert!(rendered > 500);
}

#[test]
fn sums_do_not_overflow() {
    for number in [0, u64::MAX] {
        let is_figure = |value: &Value| value.as_u64().is_some_and(|number| number > 100);
        let mut report = changed_throughout(|value| is_figure(value).then(|| json!(number)));
        repeat(&mut report["findings"], 6);
        repeat(&mut report["devices"][0]["sites"], 6);
        let page = page_of(report).unwrap();
        assert_eq!(page.contains("17179869184.0 GiB"), number > 0);
    }
}

#[test]
fn long_strings_and_long_lists_fit() {
    for filler in ["\"", "\\"] {
        let long = filler.repeat(2100);
        let mut report =
            changed_throughout(|value| Some(json!(format!("{long}{}", value.as_str()?))));
        let device = &mut report["devices"][0];
        for list in ["timeline", "lines", "sites"] {
            repeat(&mut device[list], 100);
        }
        repeat(&mut device["map"]["segments"][0]["stretches"], 100);
        for at in 0..100 {
            device["timeline"][at]["step"] = json!(at);
            device["timeline"][at]["phase"] = json!(format!("{long}{at}"));
            device["lines"][at]["file"] = json!(format!("{long}{at}"));
            device["sites"][at]["stack"] = json!([at]);
            device["map"]["segments"][0]["stretches"][at]["site"] = json!(at);
        }
        repeat(&mut report["devices"], 5);
        repeat(&mut report["notes"], 100);
        repeat(&mut report["findings"], 100);
        repeat(&mut report["excerpts"], 100);
        let report: Report = serde_json::from_value(report).unwrap();
        let page = render(&report, &vec![long; 1000]);
        assert!(page.len() <= MAX_SIZE, "{}", page.len());
        assert!(page.contains("Allocate these blocks") && page.contains("Left off this page"));
    }
}

#[test]
fn the_verdicts_device_is_kept_among_too_many() {
    let mut report = sample();
    repeat(&mut report["devices"], 300);
    for at in 0..299 {
        report["devices"][at]["name"] = json!(format!("cuda:{}", at + 1));
    }
    let page = page_of(report).unwrap();
    assert!(page.contains("value=299 checked") && page.contains("236 of the devices"));
}
